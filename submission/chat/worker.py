"""The process that renders a chat template: one line of JSON in, one line out. It imports nothing from Slipway."""

import json
import resource
import signal
import sys
import time
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

_MEMORY_BYTES = 512 << 20


@cache
def _compile(source: str) -> Any:
    """Compiles a template with the settings, tags and helpers that transformers provides."""
    from jinja2 import TemplateError, nodes
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """A no-op here, since the tag only marks the assistant's text for training."""

        tags = {"generation"}  # noqa: RUF012 (as the base class has it)

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    def reject(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    extensions: list[Any] = [GenerationTag, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=reject, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any], longest: int) -> dict[str, Any]:
    pieces, length = [], 0
    try:
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > longest:
                return {"excess": f"writes more than {longest:,} characters"}
        return {"text": "".join(pieces).encode().decode()}
    except MemoryError:
        return {"excess": "takes too much time or memory to render"}
    except Exception as error:  # a template can raise anything
        return {"error": str(error)[:200] or type(error).__name__}


def _main() -> None:
    setup = json.loads(sys.stdin.readline())
    sys.path[:] = setup["path"]
    _compile("")
    for kind, limit in {resource.RLIMIT_CORE: 0, resource.RLIMIT_AS: _MEMORY_BYTES}.items():
        with suppress(ValueError, OSError):  # a lower limit is in force, or (memory, on macOS) none can be set
            resource.setrlimit(kind, (limit, limit))
    # SIGPROF's default action kills the process, even inside one huge multiplication. It counts CPU time only.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        job, started = json.loads(line), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, job["seconds"])
        outcome = _render(setup["source"], job["variables"], job["longest"])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(outcome | {"seconds": time.process_time() - started}), flush=True)


if __name__ == "__main__":
    _main()
