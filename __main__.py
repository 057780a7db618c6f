"""What `pulumi up` runs. An installed Slipway writes the same two lines into a workspace of its own."""

from components.program import run

run()
