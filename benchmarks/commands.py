"""The time of each command on the example, and of an empty Pulumi program: `python -m benchmarks.commands`."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import yaml

from stack_state.journal import Journal
from storage.store import open_store
from submission.spec import Spec
from tests.support.slipway import ROOT, Slipway

EXAMPLE = ROOT / "examples" / "smollm2.yaml"
RUNS = 3


def time_call(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def median(action, *arguments):
    return statistics.median(time_call(action, *arguments) for _ in range(RUNS))


def time_no_op(folder):
    folder.mkdir()
    with Slipway(folder) as slipway:
        slipway.pulumi("stack", "init", "empty")
        (folder / "project" / "__main__.py").write_text("import pulumi\n")
        return median(slipway.pulumi, "preview")


def time_ls(slipway, name, count):
    """Times `ls` over `count` copies of one real stack's state and status."""
    stacks = slipway.home.state / ".pulumi" / "stacks" / "slipway"
    journal = Journal(open_store(str(slipway.home.journal)))
    state = (stacks / f"{name}.json").read_text()
    copies = [f"copy_v{number}" for number in range(1, count)]
    for copy in copies:
        (stacks / f"{copy}.json").write_text(state.replace(name, copy))
        journal.stack(copy).record_success("http://127.0.0.1", Spec(model_repo="acme/copy"))
    assert len(slipway.json("ls", "--status", "deployed")) == count
    taken = median(slipway.run, "ls")
    for copy in copies:
        (stacks / f"{copy}.json").unlink()
        shutil.rmtree(slipway.home.journal / copy)
    return taken


def time_new_previews(slipway, count):
    """Times `preview` of `count` new submissions, which share one model and differ in id and sampling."""
    folder = slipway.folder / f"new-{count}"
    folder.mkdir()
    spec = yaml.safe_load(EXAMPLE.read_text())
    for number in range(count):
        params = spec["generation_params"] | {"top_k": number + 1}
        overrides = {"submission_id": f"new{number}_v1", "generation_params": params}
        (folder / f"{number}.yaml").write_text(yaml.safe_dump(spec | overrides))
    assert [each["outcome"] for each in slipway.json("preview", folder)] == ["new"] * count
    return median(slipway.run, "preview", folder)


def measure(slipway):
    began = time.perf_counter()
    outputs = slipway.json("up", EXAMPLE)
    yield "cold `slipway up`", time.perf_counter() - began, ""
    name = outputs["submission_id"]
    for event in Journal(open_store(str(slipway.home.journal))).stack(name).events():
        if event.kind == "stage":
            yield f"of which {event.name}", event.seconds, ""
    yield "`slipway up --json`, no change (it also refreshes)", median(slipway.json, "up", EXAMPLE), "about 5"
    yield "`slipway preview`, warm", median(slipway.run, "preview", EXAMPLE), "about 5"
    yield "`slipway preview`, one new file", time_new_previews(slipway, 1), ""
    yield "`slipway preview`, 200 new files", time_new_previews(slipway, 200), "at most 5× that"
    yield "`slipway status`", median(slipway.run, "status", name), ""
    yield "`slipway gc`", median(slipway.run, "gc"), ""
    slipway.pulumi("stack", "select", name)
    slipway.pulumi("config", "set", "submission", EXAMPLE)
    yield "`pulumi up --skip-preview`, no change", median(slipway.pulumi, "up", "--yes", "--skip-preview"), "about 5"
    yield "`pulumi preview`, warm", median(slipway.pulumi, "preview"), "about 5"
    yield "`slipway ls`, 200 stacks", time_ls(slipway, name, 200), "a few"
    yield "`slipway ls`, 800 stacks", time_ls(slipway, name, 800), "at most 4× that"
    yield "`slipway destroy`", time_call(slipway.run, "destroy", name), "about 5"


def main():
    with tempfile.TemporaryDirectory() as folder, Slipway(folder) as slipway:
        del slipway.environment["SLIPWAY_PLATFORM"]
        rows = [*measure(slipway), ("`pulumi preview` of an empty program", time_no_op(Path(folder, "empty")), "")]
    print("| work | seconds | target |\n|---|---|---|")
    for work, taken, target in rows:
        print(f"| {work} | {taken:.2f} | {target} |")


if __name__ == "__main__":
    main()
