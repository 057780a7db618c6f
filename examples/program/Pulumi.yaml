name: chat-app
description: A Pulumi program of one's own, with two of Slipway's submissions in it.
runtime: python
