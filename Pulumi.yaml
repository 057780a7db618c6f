name: slipway
description: Takes a submitted Hugging Face chat model to a tested endpoint.
runtime: python
