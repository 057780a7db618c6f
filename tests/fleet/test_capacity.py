"""Reservations on one machine's folder, and on a real MinIO that several machines share."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stack_state.site import Site
from submission.errors import CapacityError
from submission.platform import Platform
from submission.settings.lifetimes import Capacity, Lifetimes
from targets import capacity
from targets.buckets import open_bucket

ONE = Capacity(endpoints=1)


@pytest.fixture
def alone(tmp_path):
    return lambda name, _home="": Site.for_stack(Platform(), name, "mark").model_copy(update={"home": str(tmp_path)})


@pytest.fixture
def shared(tmp_path, minio, bucket, monkeypatch):
    for name, value in minio.environment().items():
        monkeypatch.setenv(name, value)
    platform = Platform(s3={"endpoint": minio.endpoint}, models_bucket=bucket)
    return lambda name, home="": Site.for_stack(platform, name, "mark").model_copy(
        update={"home": str(tmp_path / home)}
    )


def gets_a_place(site, caps=ONE, developer="ann"):
    try:
        capacity.reserve(site, caps, developer, lambda _: "ann")
    except CapacityError:
        return False
    return True


def start_endpoint(site):
    (folder := site.folder / "endpoints" / "revision").mkdir(parents=True)
    return folder


def later(monkeypatch, seconds):
    now = time.time() + seconds
    monkeypatch.setattr(capacity.time, "time", lambda: now)


@pytest.mark.parametrize("where", ["alone", "shared"])
@pytest.mark.parametrize("caps", [Capacity(endpoints=3), Capacity(endpoints_per_developer=3)])
def test_a_race_hands_out_exactly_the_places_that_there_are(request, where, caps):
    site = request.getfixturevalue(where)
    with ThreadPoolExecutor(12) as pool:
        won = pool.map(lambda n: gets_a_place(site(f"m_v{n}", f"home{n % 4}"), caps, ("ann", "Ann")[n % 2]), range(12))
    assert list(won).count(True) == 3


def test_an_update_that_ends_while_another_counts_is_not_missed(shared):
    first, second = shared("a_v1"), shared("b_v1")
    start_endpoint(shared("old_v1"))
    caps = Capacity(endpoints=2)

    def deploy_meanwhile(_):
        if not first.folder.exists():
            assert gets_a_place(first, caps)
            start_endpoint(first)
            capacity.confirm(first)
        return "ann"

    with pytest.raises(CapacityError, match="held by a_v1, old_v1"):
        capacity.reserve(second, caps, "bo", deploy_meanwhile)


def test_a_failed_update_gives_its_place_back_and_a_serving_endpoint_does_not(shared):
    first, second = shared("a_v1", "here"), shared("b_v1", "there")
    assert gets_a_place(first) and gets_a_place(first) and not gets_a_place(second)
    capacity.cancel(first)
    assert gets_a_place(second)
    capacity.confirm(second)
    capacity.cancel(second)
    assert not gets_a_place(first)
    capacity.release(second)
    assert gets_a_place(first)


def test_the_place_of_a_killed_update_lapses(shared, monkeypatch):
    assert gets_a_place(shared("killed_v1", "here"))
    later(monkeypatch, 120)
    assert not gets_a_place(shared("b_v1", "there"))
    assert gets_a_place(shared("b_v1", "here")) and not gets_a_place(shared("killed_v1", "here"))
    later(monkeypatch, 7 * 3600)
    assert gets_a_place(shared("c_v1", "there"))


def test_an_endpoint_that_went_without_releasing_its_place_blocks_nothing(alone):
    first = alone("a_v1")
    assert gets_a_place(first)
    endpoint = start_endpoint(first)
    capacity.confirm(first)
    assert not gets_a_place(alone("b_v1"))
    endpoint.rmdir()
    assert gets_a_place(alone("b_v1"))


def test_without_a_cap_nothing_is_written(shared):
    site = shared("a_v1")
    for step in (capacity.confirm, capacity.cancel, capacity.release):
        step(site)
    assert list(open_bucket(site, site.models_bucket).entries()) == []


@pytest.mark.parametrize("pattern", ["baseline_v1", "baseline-v1", "Baseline_*", "BASELINE-*", "*-v1", " baseline_v1"])
def test_a_protected_pattern_matches_in_both_spellings_and_any_case(pattern):
    rules = Lifetimes(protected=(pattern,))
    assert rules.protects("baseline_v1") and rules.protects("baseline-v1") and not rules.protects("other_v2")
