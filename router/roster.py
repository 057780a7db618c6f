"""The members of the routing table in force, and the choice of one for a request."""

import hashlib
import random
from bisect import bisect_right
from itertools import accumulate
from operator import itemgetter

from router.member import Member
from submission.names import canonical_id
from submission.routing import SLOTS, RouterTable, assign_slots

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


class Roster:
    def __init__(self, table: RouterTable, earlier: dict[str, Member]) -> None:
        """Members that are in `earlier` keep their health and their counts."""
        self.table = table
        if not any(share for share, _ in table.members.values()) or table.slots.keys() - table.members.keys():
            raise ValueError("The table gives no member any traffic, or gives some to a stranger.")
        entrants = table.arena.entrants if table.arena else {}
        everyone = {name: (0.0, address) for name, address in entrants.items()} | table.members
        # The entrants are among these, so that they are checked and counted alike.
        self.members = {name: earlier.get(name) or Member(name) for name in everyone}
        for name, member in self.members.items():
            (member.share, member.address), member.is_entrant = everyone[name], name not in table.members
        self._spellings = {canonical_id(name): self.members[name] for name in table.members}
        self._entrants = [(_hash(name), member) for name, member in self.members.items() if member.is_entrant]
        slots = table.slots or assign_slots({name: share for name, (share, _) in table.members.items()}, {})
        ranges = sorted((end, name) for name, own in slots.items() for _, end in own)
        self._ends, self._owners = [end for end, _ in ranges], [self.members[name] for _, name in ranges]
        self._sharing = [self.members[name] for name in sorted(slots)]
        self.incumbent = max(self._sharing, key=lambda member: member.share)

    def named(self, text: str | None) -> Member | None:
        """Returns the member that `text` names in any spelling. The channel's own name is never a member's."""
        if not text or text == self.table.channel:
            return None
        return self.members[text] if text in self.table.members else self._spellings.get(canonical_id(text))

    def draw(self, user: str | None) -> int:
        """Returns the 64 bits that decide a request's member. For a user they are the same on every replica."""
        return _hash(f"{self.table.channel}/{user}") if user else random.getrandbits(64)

    def entrant_for(self, draw: int) -> Member | None:
        """Returns an entrant for the arena's share of the draws. One that joins or leaves moves only its own users."""
        if not (self.table.arena and (draw // SLOTS) % SLOTS < self.table.arena.share * SLOTS / 100):
            return None
        # This is rendezvous hashing.
        weights = (((own ^ draw) * _GOLDEN_RATIO % 2**64, each) for own, each in self._entrants if not each.problem)
        return max(weights, key=itemgetter(0), default=(0, None))[1]

    def choose(self, draw: int) -> Member:
        """Returns the member whose slot it is or, while that is out, a substitute. If all are out, it is tried."""
        member = self._owners[bisect_right(self._ends, draw % SLOTS)]
        return (member.problem and self.substitute(member, draw)) or member

    def substitute(self, member: Member, draw: int) -> Member | None:
        """Returns another member that is not out, in proportion to the shares."""
        if not (others := [each for each in self._sharing if not each.problem and each is not member]):
            return None
        bounds = list(accumulate(each.share for each in others))
        return others[bisect_right(bounds, (draw >> 32) / 2**32 * bounds[-1])]


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest())
