"""How an engine's replica divides its time, and what `usage` makes of the records."""

from types import SimpleNamespace

import pytest

from fleet.core import Fleet
from fleet.usage import usage
from serving.engine_server.usage_meter import UsageMeter
from serving.usage_uploader import UsageUploader
from storage.folder_store import FolderStore
from submission.spec import Spec
from submission.usage import UsageSettings

MIDNIGHT = 20_000 * 86_400


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setenv("SLIPWAY_HOME", str(tmp_path))
    (file := tmp_path / "platform.yaml").write_text("serving_classes: [{name: two, price_per_hour: 6}, {name: free}]")
    return Fleet(file)


def replica(fleet, minutes, start=MIDNIGHT, serving_class="two"):
    """Each of `minutes` has the real tokens of the submissions that are deployed in it, or is None for a spare's."""
    clock, engine = SimpleNamespace(now=start), "unassigned"
    meter = UsageMeter(UsageSettings(folder="", serving_class=serving_class, gpus=2), lambda: clock.now)
    for minute in minutes:
        if engine != (engine := None if minute is None else "engine"):
            meter.assign(engine)
        for name, tokens in (minute or {}).items():
            meter.note_caller(f"{name}.owner")
            if tokens:
                meter.count(f"{name}.owner", 1, tokens - 1, 1)
        meter.records()
        clock.now += 60
    clock.now -= 1e-6
    for name, record in meter.records().items():
        fleet.journal.store.put(f"_usage/{name}", record.model_dump_json().encode())


def figures(fleet, *fields, by="submission", since=0, until=MIDNIGHT * 2):
    entries = usage(fleet, since, until, by).entries
    return {each.name: pytest.approx([getattr(each, field) for field in fields], abs=1e-6) for each in entries}


def test_busy_minutes_go_by_tokens_idle_ones_equally_and_the_start_to_the_first(fleet):
    replica(fleet, [{}, {}, {"a": 0}, {"a": 30, "b": 10}, {"a": 0, "b": 0}, {"a": 0, "b": 5}, None, None])
    minutes = {"a": 3 + 0.75 + 0.5, "b": 0.25 + 0.5 + 1, None: 2}
    assert figures(fleet, "gpu_hours", "cost") == {name: [2 * m / 60, 6 * m / 60] for name, m in minutes.items()}
    counts = figures(fleet, "requests", "prompt_tokens", "completion_tokens", "idle_hours")
    assert (counts["a"], counts["b"]) == ([1, 29, 1, 3 / 60], [2, 13, 2, 1 / 60])
    assert figures(fleet, "gpu_hours", "requests", by="engine") == {"engine": [0.2, 3], None: [4 / 60, 0]}


def test_replicas_add_their_gpu_hours_and_not_their_idle_time(fleet):
    replica(fleet, [{"a": 0}] * 30)
    replica(fleet, [{"a": 2}] * 10 + [{"a": 0}] * 20)
    assert figures(fleet, "gpu_hours", "deployed_hours", "idle_hours") == {"a": [2, 0.5, 1 / 3]}


def test_a_period_is_whole_hours_and_may_span_days(fleet):
    replica(fleet, [{"a": 2}] * 120, start=MIDNIGHT - 3600)
    assert figures(fleet, "requests") == {"a": [120]}
    assert figures(fleet, "requests", since=MIDNIGHT + 1800) == {"a": [60]}
    assert figures(fleet, "requests", until=MIDNIGHT) == {"a": [60]}


def test_developers_are_summed_and_a_class_without_a_price_has_no_cost(fleet):
    replica(fleet, [{"a": 2, "b": 2}])
    replica(fleet, [{"c": 2}], serving_class="free")
    for name, developer in (("a", "acme"), ("b", "acme"), ("c", "other")):
        fleet.journal.stack(name).record_success("url", Spec(model_repo="x/y", developer_uid=developer))
    assert figures(fleet, "requests", "cost", by="developer") == {"acme": [2, 0.1], "other": [1, None]}
    assert fleet.journal.ids() == ["a", "b", "c"]


def test_the_uploader_sends_only_records_and_follows_no_link(tmp_path):
    shared, names = FolderStore(tmp_path / "shared"), [f"2026-01-0{day}.{'0' * 16}.json" for day in (1, 2, 3)]
    for name in (names[0], names[2], "other.json"):
        shared.put(name, b"{}")
    (shared.root / names[1]).symlink_to(__file__)
    UsageUploader(shared.root, str(tmp_path / "bucket")).upload()
    assert [entry.key for entry in FolderStore(tmp_path / "bucket").entries()] == [names[0], names[2]]
