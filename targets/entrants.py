"""Keeps each arena's entrants in step with the submissions that are deployed."""

from stack_state.site import Site
from submission.settings.arena import MAX_ENTRANTS
from targets.channels import ChannelState, Members
from targets.hosts import host_for
from targets.live_channel import LiveChannel


def expected_entrants(site: Site, state: ChannelState, leaving: str = "") -> Members:
    """Returns the published submissions that the arena admits. If they are too many, those that are in it stay."""
    if not (arena := state.arena) or not arena.entrants:
        return {}
    published = host_for(site).endpoints.published(site)
    names = [name for name in published if name != leaving and arena.admits(name)]
    names.sort(key=lambda name: (name not in state.entrants, name))
    return {name: published[name].member for name in sorted(names[:MAX_ENTRANTS])}


def update_entrants(channel: LiveChannel, leaving: str = "") -> ChannelState:
    """Lists the submissions inside the conditional write, so that of two concurrent updates the later list wins."""
    state = channel.amend(
        lambda live: live.model_copy(update={"entrants": expected_entrants(channel.site, live, leaving)})
    )
    channel.router.notify(state)
    return state


def enter_arenas(site: Site) -> list[str]:
    """Enters a submission that has just been published. Returns the channels whose arenas are full."""
    name, states = site.submission_id, host_for(site).channels.states(site)
    admitting = (each for each in states if each.arena and each.arena.admits(name) and not each.has_entrant(site))
    updated = (update_entrants(_live_channel(site, each)) for each in admitting)
    return [state.channel for state in updated if name not in state.entrants]


def leave_arenas(site: Site) -> None:
    for state in host_for(site).channels.states(site):
        if state.has_entrant(site):
            update_entrants(_live_channel(site, state), leaving=site.submission_id)


def _live_channel(site: Site, state: ChannelState) -> LiveChannel:
    return LiveChannel(site.with_stack(state.channel, state.owner_id))
