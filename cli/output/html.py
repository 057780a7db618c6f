"""Renders and saves the HTML pages. Each is self-contained, with no scripts, fonts or requests."""

import time
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from checks.stress.messages import format_failure_kind, format_seconds
from submission.disk import write_atomically


def render_template(name: str, **context: object) -> str:
    """Renders a template, which is named by its path within the `cli` package."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"seconds": format_seconds, "failure_kind": format_failure_kind, "utc_time": _utc_time}
    return environment.get_template(name).render(context)


def _utc_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def save_page(path: Path, page: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page.encode(errors="replace"))
