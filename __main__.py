"""What `pulumi up` runs: one component, made from the stack's config. examples/program does the same in code."""

import pulumi

from components.program import channel_stack, platform_stack
from components.submission import Submission, SubmissionArgs

name, config = pulumi.get_stack(), pulumi.Config()
component = (
    channel_stack(name, config) or platform_stack(name, config) or Submission(name, SubmissionArgs.from_config(config))
)
for key, value in component.outputs.items():
    pulumi.export(key, value)
