"""Renders a model's chat template, which is an outsider's program.

Jinja's sandbox keeps it from Python's insides, but not from looping or allocating without end. So it also gets a
process with limits and none of our variables. This file is that process's script, and imports nothing of Slipway's.
"""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

CPU_SECONDS = 5
_WALL_SECONDS = 120
_MEMORY_BYTES = 512 << 20
_LONGEST_TEXT = 32_000
# transformers' own tag, which only marks the assistant's words for training.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class TemplateError(Exception):
    """The template cannot be used; the text completes "The chat template …"."""


def render_all(template: str, contexts: dict[str, dict[str, Any]]) -> dict[str, str]:
    """The template's text for each context. Those that it rejects are left out, unless it rejects all."""
    job = json.dumps({"template": template, "contexts": contexts, "cpu": CPU_SECONDS, "path": sys.path})
    # Some builds of Python cannot start without this one.
    variables = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    command = [sys.executable, "-I", __file__]
    try:
        done = subprocess.run(command, input=job.encode(), capture_output=True, timeout=_WALL_SECONDS, env=variables)
    except subprocess.TimeoutExpired:
        raise TemplateError(f"did not finish in {_WALL_SECONDS} s") from None
    if done.returncode:
        raise TemplateError("takes too much time or memory to render")
    outcome = json.loads(done.stdout)
    if not outcome["texts"]:
        raise TemplateError(f"cannot be rendered: {outcome['error']}")
    return dict(outcome["texts"])


def _limit(cpu_seconds: int) -> None:
    import resource

    spent = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: spent + cpu_seconds, resource.RLIMIT_AS: _MEMORY_BYTES}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # a lower limit is in force, or (memory, on macOS) none can be set
            resource.setrlimit(kind, (limit, limit))


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)


def _render(source: str, context: dict[str, Any]) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    # The settings and helpers that transformers gives a template.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
    text = ""
    helpers = {"raise_exception": _reject, "strftime_now": time.strftime}
    for piece in environment.from_string(source).generate(**helpers, **context):
        text += piece
        if len(text) > _LONGEST_TEXT:
            _reject(f"it writes more than {_LONGEST_TEXT:,} characters for a short chat")
    return text


def _main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = [folder for folder in job["path"] if folder]
    _limit(job["cpu"])
    texts, error = {}, ""
    for name, context in job["contexts"].items():
        try:
            texts[name] = _render(job["template"], context)
        except MemoryError:
            sys.exit(1)
        except Exception as caught:  # a template can raise anything
            error = error or str(caught)[:200] or type(caught).__name__
    json.dump({"texts": texts, "error": error}, sys.stdout)


if __name__ == "__main__":
    _main()
