"""`slipway env`: environment variables that point `pulumi` and `aws s3` at Slipway's backend and buckets."""

import os
import shlex

from cli.options import JsonOption, PlatformOption
from cli.output.console import echo_json, log
from stack_state.home import Home
from stack_state.site import Site
from storage.store import S3Access
from submission.platform import PLATFORM_VARIABLE
from submission.reading import read_platform


def env(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Print shell exports for running pulumi and aws s3 directly. Usage: eval "$(slipway env)"."""
    from fleet.automation.login import log_in
    from targets.local.s3_server import S3Server
    from targets.tools import find_tool

    settings, home = read_platform(platform), Home.default()
    login = log_in(settings, home)
    variables = dict(login.environment)
    if platform:  # the path is absolute, since Pulumi runs a program from the program's folder
        variables[PLATFORM_VARIABLE] = str(platform.absolute())
    if (tools := str(find_tool("pulumi").parent)) not in os.get_exec_path():
        variables["PATH"] = os.pathsep.join([*os.get_exec_path(), tools])
    if login.url.startswith("s3://"):
        log("note: The AWS variables are left as they are, since your Pulumi backend depends on them.")
    elif settings.s3:
        variables |= S3Access(settings.s3.endpoint, settings.s3.region).environment()
    elif Site.for_platform(settings).uses_builtin_s3:
        server = S3Server(home)
        variables |= (server.ensure() if any(home.stacks.glob("*")) else server.access()).environment()
        variables |= {"AWS_SESSION_TOKEN": "", "AWS_EC2_METADATA_DISABLED": "true"}
    if as_json:
        echo_json(variables)
    else:
        print("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
