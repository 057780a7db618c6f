"""The `slipway` command, on Pulumi's Automation API."""
