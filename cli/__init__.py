"""The `slipway` command: arguments in, words and tables out."""
