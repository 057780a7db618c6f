"""The rules for many stacks, on Pulumi's Automation API: update, teardown, status, preview and gc."""
