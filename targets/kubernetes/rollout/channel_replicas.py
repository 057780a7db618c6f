"""Gives the members of channels the replicas that their channels set."""

from stack_state.site import Site
from submission.errors import SlipwayError
from submission.settings.cluster import ReplicaBounds
from targets.channels import ChannelState, Members
from targets.kubernetes.client.api import Api
from targets.kubernetes.naming import ENGINE, PART, Manifest, Owner
from targets.kubernetes.rollout import engines
from targets.kubernetes.rollout.channel_state import find_states
from targets.kubernetes.rollout.workloads import CONTROLLER_TIMEOUT_SECONDS, Workload, wait_for_endpoint
from targets.leases import engines as leases
from targets.reporter import Reporter


def replica_bounds(api: Api, owner: Owner) -> ReplicaBounds | None:
    """Returns the largest bounds that any of the submission's channels sets, or None if none does."""
    return _largest_bounds(find_states(api), owner)


def resize(api: Api, channel: Site, members: Members, reporter: Reporter | None) -> None:
    """Applies each member's replica bounds. With a `reporter`, it also waits for the added replicas."""
    states, scaled_up = find_states(api), []
    for name, member in members.items():
        site = channel.with_stack(name, member.backend)
        owner = Owner.from_site(site)
        for service in api.find("InferenceService", owner.selector()):
            scaled_up += _resize(api, site, service, _largest_bounds(states, owner) or member.own)
    if reporter is None:
        return
    for name in scaled_up:
        try:
            wait_for_endpoint(Workload(api, "InferenceService", name), CONTROLLER_TIMEOUT_SECONDS, reporter)
        except SlipwayError as error:
            raise SlipwayError(f"{name} does not get the replicas that the channel sets. {error}") from None


def _largest_bounds(states: list[ChannelState], owner: Owner) -> ReplicaBounds | None:
    found = [each.replicas for each in states if each.replicas and each.has_member(owner.submission_id, owner.owner_id)]
    if not found:
        return None
    return ReplicaBounds(min=max(each.min for each in found), max=max(each.effective_max for each in found))


def _resize(api: Api, site: Site, service: Manifest, bounds: ReplicaBounds) -> list[str]:
    """Sets the replica bounds of a predictor and its engine. Returns the names of the InferenceServices that grow."""
    name, labels = service["metadata"]["name"], service["metadata"]["labels"]
    growing = [name] if bounds.min > service["spec"]["predictor"]["minReplicas"] else []
    engines.set_bounds(api, service, Owner.from_site(site).metadata(name, "predictor", labels[PART]), bounds)
    if engine := labels.get(ENGINE):
        leases.set_bounds(site, engine, bounds)
        engines.resize(api, site, engine)
    return [*([engines.workload(api, engine).name] if engine and growing else []), *growing]
