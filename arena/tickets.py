"""The ids of battles and replies. Each is encrypted, and holds all that a vote needs, so no replica keeps a record."""

import base64
import hmac
import secrets
import struct
import time
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

BATTLE_PREFIX = "battle"

_HEAD = struct.Struct("!qIq")
# A model's key is padded to the longest possible, so that an id's length says nothing of who took part.
_SIDE = struct.Struct("!72sII")


@dataclass(frozen=True)
class Side:
    """One of a battle's replies."""

    model: str
    characters: int
    milliseconds: int


@dataclass(frozen=True)
class Ticket:
    # The hash of the user's id, or 0.
    user: int
    # A battle's two sides, or the model that wrote an ordinary reply.
    subject: tuple[Side, ...] | str
    id: int = field(default_factory=lambda: secrets.randbits(63))
    issued: int = field(default_factory=lambda: int(time.time()))


class Tickets:
    def __init__(self, key: str) -> None:
        self._cipher = AESSIV(hmac.digest(key.encode(), b"ids", "sha256"))
        self._user_key = hmac.digest(key.encode(), b"users", "sha256")

    def hash_user(self, user: str | None) -> int:
        if not user:
            return 0
        return int.from_bytes(hmac.digest(self._user_key, user.encode(errors="surrogateescape"), "sha256")[:8]) >> 1

    def seal(self, prefix: str, ticket: Ticket) -> str:
        if isinstance(ticket.subject, str):
            subject = ticket.subject.encode()
        else:
            subject = b"".join(_SIDE.pack(s.model.encode(), s.characters, s.milliseconds) for s in ticket.subject)
        plain = _HEAD.pack(ticket.id, ticket.issued, ticket.user) + subject
        return f"{prefix}-{_encode(self._cipher.encrypt(plain, [prefix.encode()]))}"

    def open(self, text: str) -> Ticket | None:
        """Returns None unless `text` is exactly an id that was sealed with this key."""
        prefix, _, encoded = text.partition("-")
        try:
            sealed = base64.urlsafe_b64decode(f"{encoded}==")
            plain = self._cipher.decrypt(sealed, [prefix.encode()])
        except (InvalidTag, ValueError):
            return None
        if _encode(sealed) != encoded:
            return None
        (number, issued, user), rest = _HEAD.unpack_from(plain), plain[_HEAD.size :]
        if prefix != BATTLE_PREFIX:
            return Ticket(user, rest.decode(), number, issued)
        sides = (Side(model.rstrip(b"\0").decode(), *figures) for model, *figures in _SIDE.iter_unpack(rest))
        return Ticket(user, tuple(sides), number, issued)


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
