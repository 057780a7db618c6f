"""Who gets which API key, on the real API server and with the roles that the platform grants."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from components.channels.members import member_problems, shared_key
from components.planning import api_keys
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from submission.errors import RefusedError, SlipwayError
from submission.platform import Platform
from targets.channels import RouteMember, RoutingTable
from targets.kubernetes.client import ownership
from targets.kubernetes.client.api import ApiError
from targets.kubernetes.doctor import cluster_checks
from targets.kubernetes.manifests import endpoint, pods, route
from targets.kubernetes.platform import platform_key
from tests.cluster.rig.bench import BASICS, make_plan
from tests.cluster.rig.client import path_of

PUBLISHED = {"route": {"host": "{name}.test"}}
OPEN = {"cluster": {"open_endpoints": ["M-V*"]}}
SITE = Site.for_stack(Platform.model_validate(BASICS), "m_v1", "ourbackend")


def platform(**settings):
    return Platform.model_validate(BASICS | settings)


def record(key, settings=None, site=SITE, active=True):
    plan = make_plan(platform(**settings or {}), site.submission_id, key=key and "fingerprint")
    return SubmissionRecord(plan=plan, site=site, api_key=key, active=active)


def choose(given, settings, previous, site=SITE, mode="offline", **options):
    return api_keys.choose_key(given, platform(**settings), site, previous, mode=mode, **options)


@pytest.mark.parametrize(
    ("given", "settings", "previous", "expected"),
    [
        (None, {}, None, platform_key.PLACEHOLDER),
        (None, PUBLISHED, None, platform_key.PLACEHOLDER),
        (None, {"cluster": {"open_endpoints": ["other_v1"]}}, None, platform_key.PLACEHOLDER),
        ("own", PUBLISHED, None, "own"),
        (None, PUBLISHED, record("own"), "own"),
        (None, OPEN | PUBLISHED, None, None),
        ("own", OPEN, None, "own"),
        (None, OPEN, record("own"), "own"),
        ("none", OPEN, record("own"), None),
        (None, PUBLISHED, record(None, OPEN), platform_key.PLACEHOLDER),
        (None, {}, record(None), None),
        ("none", {}, record(None), None),
        (None, OPEN | PUBLISHED, record(None, PUBLISHED), None),
        ("own", PUBLISHED, record(None, PUBLISHED), "own"),
    ],
)
def test_the_key_of_an_update(given, settings, previous, expected):
    assert choose(given, settings, previous) == expected


@pytest.mark.parametrize(
    ("given", "settings", "previous", "cause"),
    [
        ("none", {}, None, "needs a key"),
        ("none", {}, record("own"), "needs a key"),
        ("none", {}, record(None, OPEN), "needs a key"),
        (None, PUBLISHED, record(None, PUBLISHED), "slipway platform key"),
        ("none", PUBLISHED, record(None, PUBLISHED), "slipway platform key"),
        (None, PUBLISHED, record(None), "slipway platform key"),
        (None, PUBLISHED, record(" ", PUBLISHED), "slipway platform key"),
    ],
)
def test_an_endpoint_that_would_be_open_is_refused(given, settings, previous, cause):
    with pytest.raises(RefusedError, match=cause) as caught:
        choose(given, settings, previous)
    assert "open_endpoints: [m_v1]" in str(caught.value)


def test_a_published_stack_without_a_key_can_be_deactivated():
    assert choose(None, PUBLISHED, record(None, PUBLISHED), active=False) is None


def test_on_loopback_a_key_is_optional_and_kept(monkeypatch):
    def local(given, previous=None):
        return api_keys.choose_key(given, Platform(), Site.for_stack(Platform(), "m_v1", "ourbackend"), previous)

    assert [local(None), local("own"), local(None, record("own")), local("none", record("own"))] == [
        None,
        "own",
        "own",
        None,
    ]
    monkeypatch.setenv("SLIPWAY_API_KEY", "ambient")
    assert [local(None, record("own")), local("configured")] == ["ambient", "configured"]
    with pytest.raises(RefusedError, match="blank"):
        local(" \n")


@pytest.mark.parametrize(
    ("key", "recorded", "today", "is_refused"),
    [
        (None, PUBLISHED, PUBLISHED, True),
        (None, PUBLISHED, None, True),
        (None, PUBLISHED, OPEN, False),
        (None, OPEN, None, False),
        (None, OPEN, {}, True),
        (None, {}, {}, False),
        ("own", PUBLISHED, PUBLISHED, False),
    ],
)
def test_redeploy_from_a_record_is_judged_by_todays_file(key, recorded, today, is_refused):
    arguments = record(key, recorded, active=False), None if today is None else platform(**today)
    if is_refused:
        with pytest.raises(RefusedError, match="would start with no API key"):
            api_keys.check_redeploy(*arguments)
    else:
        assert api_keys.check_redeploy(*arguments) is None


def test_redeploy_does_not_drop_a_key_that_it_is_given(monkeypatch):
    monkeypatch.setenv("SLIPWAY_API_KEY", "own")
    for site in (SITE, Site.for_stack(Platform(), "m_v1", "ourbackend")):
        api_keys.check_redeploy(record("own", OPEN, site, active=False), None)
        with pytest.raises(RefusedError, match="would come back open"):
            api_keys.check_redeploy(record(None, OPEN, site, active=False), None)


def test_a_program_with_a_finished_plan_cannot_start_an_open_endpoint(bench):
    made = bench()
    for allowed in (record("own", PUBLISHED), record(None, OPEN), record(None, active=False)):
        api_keys.check_finished_plan(allowed)
    with pytest.raises(RefusedError, match="has no API key"):
        api_keys.check_finished_plan(record(None, site=made.site))
    ownership.reserve(made.api, made.owner)
    api_keys.check_finished_plan(record(None, site=made.site))
    with pytest.raises(RefusedError, match="has no API key"):
        api_keys.check_finished_plan(record(None, PUBLISHED, made.site))


def test_stacks_that_race_on_an_older_platform_get_one_key_and_platforms_differ(bench):
    made = bench()
    with ThreadPoolExecutor(6) as pool:
        (key,) = set(pool.map(lambda _: choose(None, {}, None, made.site, "deploy"), range(6)))
    assert len(key) > 64 and key == platform_key.read(made.api).value != platform_key.ensure(bench().api).value
    assert key not in repr(platform_key.read(made.api))
    assert ownership.submission_ids(made.api) == []


def test_a_preview_makes_no_key_and_needs_no_right_to_read_it(bench, cluster, tmp_path):
    made = bench()
    assert choose(None, {}, None, made.site, "preview") == platform_key.PLACEHOLDER
    assert platform_key.read(made.api) is None
    key = platform_key.ensure(made.api).value
    assert choose(None, {}, None, made.site, "preview") == key

    kubeconfig = cluster.plane.kubeconfig(tmp_path / "kubeconfig", "viewer")
    with pytest.raises(ApiError, match="403"):
        choose(None, {}, None, made.site, "deploy")
    for lose_access in (lambda: None, kubeconfig.unlink):
        lose_access()
        assert choose(None, {}, None, made.site, "preview") == platform_key.PLACEHOLDER
        assert choose(None, {}, record(key), made.site, "preview") == key


def test_a_rotation_moves_the_stacks_that_have_the_platforms_key_and_no_other(bench):
    made = bench()
    first = platform_key.ensure(made.api).value
    second, third = (platform_key.rotate(made.api).value for _ in range(2))
    assert len({first, second, third}) == 3
    kept = [first, second, third, "own", "slipway_of_another_platform"]
    assert [choose(None, {}, record(key), made.site, "deploy") for key in kept] == [third, third, *kept[2:]]
    with pytest.raises(RefusedError, match="rotated out") as caught:
        choose(first, {}, record(third), made.site, "deploy")
    assert first not in str(caught.value)
    with pytest.raises(RefusedError, match="rotated out"):
        api_keys.check_redeploy(record(second, site=made.site, active=False), None)


def test_a_deleted_or_emptied_secret_cuts_no_client_off(bench, cluster):
    made = bench()
    key, path = platform_key.ensure(made.api).value, path_of("v1", "Secret", made.namespace, platform_key.SECRET_NAME)
    cluster.admin.merge(path, {"data": None})
    with pytest.raises(SlipwayError, match="has no SLIPWAY_API_KEY"):
        choose(None, {}, None, made.site, "deploy")
    cluster.remove(cluster.admin.get(path))
    assert platform_key.ensure(made.api).value != key
    assert choose(None, {}, record(key), made.site, "deploy") == key


def test_the_doctor_names_open_endpoints_and_retired_keys(bench, cluster):
    def verdict(settings):
        return next((ok, detail) for name, ok, detail in cluster_checks.diagnose(settings) if name == "API key")

    made = bench(**PUBLISHED)
    cluster.kserve.ignored.add(made.namespace)
    made.start_endpoint(with_artifact=False)
    assert verdict(made.platform) == (
        True,
        "the next `slipway platform up` generates it; open inside the cluster: m_v1",
    )
    for manifest in route.route_objects(made.owner, made.plan):
        cluster.admin.apply(manifest)
    ok, detail = verdict(made.platform)
    assert not ok and "Published with no API key: m_v1" in detail
    declared = made.platform.cluster.model_copy(update={"open_endpoints": ("*",)})
    assert verdict(made.platform.model_copy(update={"cluster": declared}))[0]

    data = pods.encode_secret_data({"SLIPWAY_API_KEY": platform_key.ensure(made.api).value})
    cluster.admin.apply(endpoint.key_secret(made.owner, made.plan, data))
    assert verdict(made.platform) == (True, "`slipway platform key` prints it")
    platform_key.rotate(made.api)
    assert verdict(made.platform) == (False, "Still on a retired API key: m_v1. Run `slipway up` on each.")


@pytest.mark.parametrize("settings", [Platform(), platform(cluster={"open_endpoints": ["prod"]})])
@pytest.mark.parametrize(
    ("shared", "given", "cause"),
    [(None, "key", "have no key"), ("key", "other", "require another key"), ("key", "none", "require a key")],
)
def test_a_key_given_to_a_channel_must_be_its_members(settings, shared, given, cause):
    api_keys.check_channel_key("prod", settings, shared)
    api_keys.check_channel_key("prod", settings, shared, shared or "none")
    with pytest.raises(RefusedError, match=cause):
        api_keys.check_channel_key("prod", settings, shared, given)


def test_a_channel_is_open_only_where_it_is_declared_so_itself():
    with pytest.raises(RefusedError, match=r"open_endpoints: \[prod\]"):
        api_keys.check_channel_key("prod", platform(**OPEN), None)
    alone = RoutingTable(channel="prod", members={"m_v1": RouteMember(share=100, backend=SITE.backend)})
    with pytest.raises(RefusedError, match="which would then be open"):
        api_keys.check_member_key_change(record(None, OPEN), [alone])
    api_keys.check_member_key_change(record(None, {"cluster": {"open_endpoints": ["*"]}}), [alone])


def test_members_may_move_one_by_one_only_to_the_platforms_key():
    both = RoutingTable(
        channel="prod", members=dict.fromkeys(("m_v1", "m_v2"), RouteMember(share=50, backend=SITE.backend))
    )
    api_keys.check_member_key_change(record("slipway_0123"), [both])
    with pytest.raises(RefusedError, match="whose members share one"):
        api_keys.check_member_key_change(record("own"), [both])


def test_a_preview_knows_that_a_new_member_will_have_the_platforms_key():
    members = {"new_v1": record(platform_key.PLACEHOLDER), "m_v1": record("slipway_0123")}
    assert (member_problems(SITE, members), shared_key(members)) == ([], "slipway_0123")
    for other in ("own", None):
        assert "must share one API key" in member_problems(SITE, members | {"m_v1": record(other)})[0]
