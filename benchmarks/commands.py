"""How long the commands take on the example, beside an empty Pulumi program: `python -m benchmarks.commands`."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import yaml

from storage.journal import Journal
from storage.store import open_store
from submission.spec import Spec
from tests.support.slipway import ROOT, Slipway

EXAMPLE = ROOT / "examples" / "smollm2.yaml"
RUNS = 3


def seconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def median(action, *arguments):
    return statistics.median(seconds(action, *arguments) for _ in range(RUNS))


def empty_preview(folder):
    folder.mkdir()
    with Slipway(folder) as slipway:
        slipway.pulumi("stack", "init", "empty")
        (folder / "project" / "__main__.py").write_text("import pulumi\n")
        return median(slipway.pulumi, "preview")


def listing(slipway, name, count):
    """`ls` over copies of one real stack's state and status."""
    stacks = slipway.home.state / ".pulumi" / "stacks" / "slipway"
    journal = Journal(open_store(str(slipway.home.journal)))
    state = (stacks / f"{name}.json").read_text()
    copies = [f"copy_v{number}" for number in range(1, count)]
    for copy in copies:
        (stacks / f"{copy}.json").write_text(state.replace(name, copy))
        journal.succeed(copy, Spec(model_repo="acme/copy"), "http://127.0.0.1")
    assert len(slipway.json("ls", "--status", "deployed")) == count
    taken = median(slipway.run, "ls")
    for copy in copies:
        (stacks / f"{copy}.json").unlink()
        shutil.rmtree(slipway.home.journal / copy)
    return taken


def preview_of_new_files(slipway, count):
    """They differ in their id and their sampling, and share one model."""
    folder = slipway.folder / f"new-{count}"
    folder.mkdir()
    spec = yaml.safe_load(EXAMPLE.read_text())
    for number in range(count):
        params = spec["generation_params"] | {"top_k": number + 1}
        own = {"submission_id": f"new{number}_v1", "generation_params": params}
        (folder / f"{number}.yaml").write_text(yaml.safe_dump(spec | own))
    assert [each["outcome"] for each in slipway.json("preview", folder)] == ["new"] * count
    return median(slipway.run, "preview", folder)


def measure(slipway):
    began = time.perf_counter()
    outputs = slipway.json("up", EXAMPLE)
    yield "cold `slipway up`", time.perf_counter() - began, ""
    name = outputs["submission_id"]
    for event in Journal(open_store(str(slipway.home.journal))).events(name):
        if event.kind == "stage":
            yield f"of which {event.name}", event.seconds, ""
    yield "`slipway up --json`, no change (it also refreshes)", median(slipway.json, "up", EXAMPLE), "about 5"
    yield "`slipway preview`, warm", median(slipway.run, "preview", EXAMPLE), "about 5"
    yield "`slipway preview`, one new file", preview_of_new_files(slipway, 1), ""
    yield "`slipway preview`, 200 new files", preview_of_new_files(slipway, 200), "at most 5× that"
    yield "`slipway status`", median(slipway.run, "status", name), ""
    yield "`slipway gc`", median(slipway.run, "gc"), ""
    slipway.pulumi("stack", "select", name)
    slipway.pulumi("config", "set", "submission", EXAMPLE)
    yield "`pulumi up --skip-preview`, no change", median(slipway.pulumi, "up", "--yes", "--skip-preview"), "about 5"
    yield "`pulumi preview`, warm", median(slipway.pulumi, "preview"), "about 5"
    yield "`slipway ls`, 200 stacks", listing(slipway, name, 200), "a few"
    yield "`slipway ls`, 800 stacks", listing(slipway, name, 800), "at most 4× that"
    yield "`slipway destroy`", seconds(slipway.run, "destroy", name), "about 5"


def main():
    with tempfile.TemporaryDirectory() as folder, Slipway(folder) as slipway:
        del slipway.environment["SLIPWAY_PLATFORM"]
        rows = [*measure(slipway), ("`pulumi preview` of an empty program", empty_preview(Path(folder, "empty")), "")]
    print("| work | seconds | target |\n|---|---|---|")
    for work, taken, target in rows:
        print(f"| {work} | {taken:.2f} | {target} |")


if __name__ == "__main__":
    main()
