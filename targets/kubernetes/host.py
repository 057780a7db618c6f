"""A cluster as a host. Its builds and caches are objects, which have owners of their own in the stack."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING

from submission.errors import RefusedError, SlipwayError
from submission.names import PLATFORM_STACK
from submission.plan import Plan
from submission.platform import Platform
from submission.spec import Role
from targets import ownership as prefixes
from targets.backend import PASSPHRASE, PASSPHRASE_FILE
from targets.channels import Board, Table, must_be_free
from targets.home import Home
from targets.host import Diagnosis, Leftover, outcome
from targets.kubernetes import (
    channel,
    diagnosis,
    doctor,
    endpoint,
    logs,
    ownership,
    prerequisites,
    reach,
    rollout,
    scaling,
)
from targets.kubernetes.identity import cluster_identity, connect, connect_to_remove
from targets.kubernetes.naming import MANAGED, SUBMISSION, Owner
from targets.kubernetes.rehearsal import Rehearsal
from targets.site import Site

if TYPE_CHECKING:
    from targets.usage import Usage

_ADDRESSES = ("Service", "Route", "HTTPRoute")
_PROBE_SECONDS = 5


class KubernetesHost:
    # An update may run on another machine, and this is longer than any build.
    silence: float = 6 * 3600

    def default_backend(self, home: Home) -> str:
        raise RefusedError(
            "A cluster's state needs a backend that your team shares. "
            "Set `backend` in the platform file (such as s3://bucket/state), or run `pulumi login`."
        )

    def log_in(self, platform: Platform, home: Home, backend: str) -> dict[str, str]:
        file = os.environ.get(PASSPHRASE_FILE)
        has_passphrase = PASSPHRASE in os.environ or (file and not file.startswith(f"{home.root}/secrets/"))
        usual = "default" if backend.startswith(("https://", "http://")) else "passphrase"
        if (platform.secrets_provider or usual) == "passphrase" and not has_passphrase:
            raise RefusedError(
                "A cluster's state needs a secrets provider that your team shares. "
                f"Set `secrets_provider` in the platform file (such as awskms://alias/slipway), or {PASSPHRASE}."
            )
        return {}

    def locate(self, platform: Platform, submission_id: str, backend: str) -> Site:
        return Site.of(platform, submission_id, backend, cluster_identity(platform))

    def is_occupied(self, site: Site) -> bool:
        return ownership.is_reserved(connect(site), Owner.of(site))

    def must_allow_update(self, site: Site, plan: Plan, previous: Plan | None, active: bool, dry_run: bool) -> None:
        prerequisites.must_allow_update(site, plan, previous, active, dry_run)

    def must_allow_removal(self, site: Site) -> None:
        must_be_free(site, self.tables(site), "destroyed")
        prerequisites.must_allow_removal(site)

    def cost(self, site: Site, plan: Plan, previous: Plan | None) -> str | None:
        owner = Owner.of(site)
        if previous and plan.platform.route.gateway:
            with suppress(SlipwayError):
                plan = scaling.within(plan, channel.replicas_of(connect(site), owner))
        replicas = plan.platform.cluster.replicas
        if previous is None or previous.revision == plan.revision:
            return scaling.cost_of_update(plan, [])
        serving = None
        if replicas.at_most > replicas.at_start:
            with suppress(SlipwayError):
                serving = rollout.ready_elsewhere(connect(site), owner, plan.revision)
        return scaling.cost_of_update(plan, [endpoint.inference_service(owner, previous)], serving)

    def prepare(self, site: Site, role: Role) -> None:
        """The platform stack has made the buckets."""

    def end_builds(self, site: Site) -> None:
        """The next update follows the Job that it finds."""

    def sweep_artifact(self, site: Site, digest: str) -> None:
        """Its Job goes with its Part."""

    def sweep(self, site: Site) -> None:
        ownership.sweep(site)

    def release(self, site: Site) -> None:
        """The sweep has left nothing."""

    def rest(self, site: Site) -> None:
        """The store is not ours to stop."""

    def reach(self, site: Site, url: str) -> AbstractContextManager[str]:
        return reach.reach(site, url)

    def probe(self, site: Site, url: str, revision: str) -> str | None:
        return rollout.probe(site, url, revision, _PROBE_SECONDS)

    def replicas(self, site: Site, revision: str) -> tuple[int, int] | None:
        return rollout.replicas(connect(site), Owner.of(site), revision)

    def board(self, site: Site) -> Board:
        return channel.GatewayBoard(site)

    def channel_url(self, site: Site, table: Table) -> str | None:
        return channel.url_of(Owner.of(site), table)

    def tables(self, site: Site) -> list[Table]:
        api = connect_to_remove(site)
        return channel.tables(api) if api else []

    def occupants(self, site: Site) -> list[str]:
        services = connect(site).find("InferenceService", f"{MANAGED}=slipway,{SUBMISSION}")
        return sorted({each["metadata"]["labels"][SUBMISSION] for each in services})

    def usage(self, site: Site, revision: str) -> "dict[str, Usage]":
        from targets.usage import scrape

        api, found = connect(site), {}
        for pod in filter(diagnosis.is_living, api.find("Pod", Owner.of(site).selector(part=revision))):
            if not diagnosis.is_ready(pod):
                raise SlipwayError("one of its pods is not ready")
            with reach.reach_pod(api, pod["metadata"]["name"], endpoint.PORT) as origin:
                found[pod["metadata"]["name"]] = scrape(origin)
        return found

    def logs(self, site: Site, follow: bool) -> Iterator[str]:
        return logs.logs(site, follow)

    def leftovers(self, platform: Platform) -> list[Leftover]:
        objects = [
            Leftover(found.submission_id, found.backend, f"{found.kind} {found.name}", found.kind in _ADDRESSES)
            for found in ownership.owned_objects(platform)
            if found.submission_id != PLATFORM_STACK
        ]
        return [*prefixes.leftovers(Site.shared(platform)), *objects]

    def diagnose(self, platform: Platform) -> list[Diagnosis]:
        return [outcome("s3", lambda: _buckets(Site.shared(platform))), *doctor.diagnose(platform)]

    def rehearse(self, platform: Platform, backend: str, tell: Callable[[str], None]) -> list[Diagnosis]:
        site = self.locate(platform, f"slipway-doctor-{secrets.token_hex(2)}", backend)
        return Rehearsal(platform, site, tell).run()


def _buckets(site: Site) -> str:
    if missing := site.missing_buckets():
        raise SlipwayError(f"There is no bucket {' or '.join(missing)}. Run `slipway platform up`.")
    return f"{' and '.join(site.buckets)} can be read"
