"""Finds and removes the processes and folders of local stacks."""

from stack_state.home import Home
from stack_state.journal import Journal
from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.platform import Platform
from targets import processes, s3_prefixes
from targets.channels import require_removable
from targets.host import Leftover
from targets.local import route, spares
from targets.local.build import builds_tag, shared_build_name
from targets.local.host import channels
from targets.local.s3_server import S3Server


def validate_removal(site: Site) -> None:
    require_removable(site, channels.states(site))


def stop_builds(site: Site) -> None:
    processes.stop(builds_tag(site), grace=0)


def remove_artifact(site: Site, digest: str) -> None:
    processes.stop(builds_tag(site) / digest, grace=0)
    FolderStore(site.folder / "cache" / digest).clear()


def stop_shared_build(site: Site, digest: str) -> None:
    processes.stop(builds_tag(site) / shared_build_name(digest), grace=0)


def stop_workloads(site: Site) -> None:
    site.local_home.make(site.folder)
    processes.stop(site.folder, grace=2)


def remove_remains(site: Site) -> None:
    FolderStore(site.folder).clear()
    if site.local_home.pool.exists():
        spares.remove_dead(site.local_home)
    stop_idle_s3_server(site)
    Journal.at(site).delete_old_entries()


def stop_idle_s3_server(site: Site) -> None:
    if site.local_home.s3.exists():
        S3Server(site.local_home).stop_if_unused()


def leftovers(platform: Platform) -> list[Leftover]:
    site, home = Site.for_platform(platform), Home.default()
    has_no_objects = site.uses_builtin_s3 and not (home.s3 / "data").exists()
    found = [] if has_no_objects else s3_prefixes.leftovers(site)
    found += [_leftover(folder.name, str(folder), route.was_published(folder)) for folder in home.stacks.glob("*")]
    for process, tag in processes.tagged(home.stacks).items():
        found.append(_leftover(tag.relative_to(home.stacks).parts[0], f"process {process.pid} ({tag.name})"))
    return found


def _leftover(folder_name: str, description: str, is_address: bool = False) -> Leftover:
    identifier, _, owner_id = folder_name.rpartition(".")
    return Leftover(identifier, owner_id, description, is_address)
