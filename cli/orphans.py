"""What carries this backend's mark and belongs to none of its stacks, as after `pulumi stack rm --force`."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from cli.fleet import Fleet
from storage.journal import HISTORY_PREFIX
from submission.names import PLATFORM_STACK
from targets import ownership, stack
from targets.local import processes
from targets.local.s3_server import S3Server


def collect(fleet: Fleet, remove: bool) -> dict[str, list[str]]:
    """By submission id."""
    made = defaultdict(list)
    try:
        for name, item in [*_in_s3(fleet), *(_on_machine if fleet.platform.target == "local" else _on_cluster)(fleet)]:
            made[name].append(item)
        # The stacks are listed second: one that has made something by now has recorded its claim before.
        stacks = fleet.stacks()
        orphans = {name: items for name, items in sorted(made.items()) if not stacks.get(name, {}).get("resourceCount")}
        for name in orphans if remove else ():
            with fleet.exclusive(name) as workspace:
                if not ((state := workspace.state()) and state.resources):
                    stack.remove_stack(stack.locate(fleet.platform, name, fleet.login.fingerprint))
        return orphans
    finally:
        if fleet.platform.target == "local":
            S3Server(fleet.home).stop_if_unused()


def _in_s3(fleet: Fleet) -> Iterator[tuple[str, str]]:
    site = fleet.site(PLATFORM_STACK)
    if site.has_own_s3_server and not (fleet.home.s3 / "data").exists():
        return
    for bucket in {site.models_bucket, site.rewards_bucket}:
        prefixes = [f"{name}/" for name in site.store(bucket).folders() if f"{name}/" != HISTORY_PREFIX]
        stores = [site.store(bucket, prefix) for prefix in prefixes]
        with ThreadPoolExecutor(16) as pool:
            for store, owner in zip(stores, pool.map(ownership.owner_of, stores), strict=True):
                if owner and owner.backend == site.backend:
                    yield owner.submission_id, store.uri


def _on_machine(fleet: Fleet) -> Iterator[tuple[str, str]]:
    stacks = fleet.home.stacks
    things = [(folder.name, str(folder)) for folder in stacks.glob("*")]
    for process, tag in processes.tagged(stacks).items():
        things.append((tag.relative_to(stacks).parts[0], f"process {process.pid} ({tag.name})"))
    for folder, item in things:
        name, _, backend = folder.rpartition(".")
        if backend == fleet.login.fingerprint:
            yield name, item


def _on_cluster(fleet: Fleet) -> Iterator[tuple[str, str]]:
    from targets.kubernetes.access import owned_objects

    for found in owned_objects(fleet.platform):
        if found.backend == fleet.login.fingerprint and found.submission_id != PLATFORM_STACK:
            yield found.submission_id, f"{found.kind} {found.name}"
