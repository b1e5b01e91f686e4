"""The replies that a site keeps for a while, so that a repeated message gets the same bytes.

Keeping a reply serves the study, and protects nothing: a message whose reply is gone is refused,
and never worked on again. So a reply can be dropped at any time. What is kept has left the site
already, and holds none of a run's secrets.
"""

import time
from typing import NamedTuple

from fedchi2_flwr import limits

MOST_REPLIES = 4096
# Room for the largest reply that there can be.
MOST_BYTES = limits.MAX_MESSAGE_BYTES


class _Kept(NamedTuple):
    reply: bytes
    until: float


class KeptReplies:
    """The latest replies to one sender, by the hash of the message that each answers.

    Each analyst has its own, and all strangers share one, so nobody can push out another's.
    """

    def __init__(self) -> None:
        self._kept: dict[bytes, _Kept] = {}
        self._bytes = 0

    def get(self, message_hash: bytes) -> bytes | None:
        """Return the reply that this message got, if it is still kept."""
        kept = self._kept.get(message_hash)
        return kept.reply if kept else None

    def keep(self, message_hash: bytes, reply: bytes, seconds: float) -> None:
        """Keep the reply to a new message for so long, and drop the oldest to make room."""
        while self._kept and not self._has_room_for(reply):
            self._drop(next(iter(self._kept)))
        self._kept[message_hash] = _Kept(reply, time.monotonic() + seconds)
        self._bytes += len(reply)

    def drop_expired(self) -> None:
        """Drop the replies that no sender can still be waiting for."""
        now = time.monotonic()
        for message_hash in [key for key, kept in self._kept.items() if kept.until < now]:
            self._drop(message_hash)

    def _has_room_for(self, reply: bytes) -> bool:
        return len(self._kept) < MOST_REPLIES and self._bytes + len(reply) <= MOST_BYTES

    def _drop(self, message_hash: bytes) -> None:
        self._bytes -= len(self._kept.pop(message_hash).reply)
