"""When to try again, how often to poll, and how much to send at a time."""

import time

import tenacity

from fedchi2_flwr.flower.link.pieces import LARGEST_PIECE, SMALLEST_PIECE
from fedchi2_flwr.flower.link.superlink_client import LinkError

_FIRST_BACKOFF_SECONDS = 0.05
_LONGEST_BACKOFF_SECONDS = 3
# An empty poll costs the SuperLink as much as a message does, so polling faster slows a study down.
_SHORTEST_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 0.4
# Polling adds at most this share to a wait, between the two limits above.
_POLL_SHARE = 1 / 6
_FIRST_PIECE = 128 * 2**10
# A call that is answered within this time shows a link with room to spare. One that is not may
# have been lost.
PROMPT_SECONDS = 3
_LONGEST_RESEND_SECONDS = 60


def retrying(seconds: float) -> tenacity.Retrying:
    """Return a caller that repeats a function after each LinkError, for at most `seconds`.

    The waits are random, so that a SuperLink's nodes do not all come back at the same moment.
    """
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(LinkError),
        wait=tenacity.wait_random_exponential(_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS),
        stop=tenacity.stop_after_delay(seconds),
        reraise=True,
    )


class Polling:
    """Polls often just after something has happened, and then ever less, to spare the processor."""

    def __init__(self) -> None:
        self._last_event = time.monotonic()
        self._last_poll = self._last_event

    def note_event(self) -> None:
        """Note that a message was just sent, so that the next is likely to come soon."""
        self._last_event = time.monotonic()
        self._last_poll = self._last_event

    def wait(self) -> None:
        """Sleep until the next poll is due. On a slow link, the last one has taken that long."""
        now = time.monotonic()
        interval = _POLL_SHARE * (now - self._last_event)
        interval = min(max(interval, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
        time.sleep(max(0, self._last_poll + interval - now))
        self._last_poll = time.monotonic()


def resend_seconds(calls_so_far: int) -> float:
    """Return how long to wait for an answer to a call made so often: 3 s, 6 s, 12 s and so on.

    The analyst cannot tell a lost call from a site that is counting, so the waits grow.
    """
    return float(min(PROMPT_SECONDS * 2 ** (calls_so_far - 1), _LONGEST_RESEND_SECONDS))


class PieceSize:
    """How many bytes to put in one piece for one site: what its link carries in a few seconds.

    So no request comes near its timeout on a slow link, and a fast one is not held back.
    """

    def __init__(self) -> None:
        self.bytes = _FIRST_PIECE

    def note_answer(self, carried: int, seconds: float) -> None:
        """Grow, if a full piece went through promptly."""
        if carried >= self.bytes and seconds < PROMPT_SECONDS:
            self.bytes = min(2 * self.bytes, LARGEST_PIECE)

    def note_loss(self, carried: int) -> None:
        """Shrink, since the piece may have been too large for the link."""
        if carried > SMALLEST_PIECE:
            self.bytes = max(carried // 2, SMALLEST_PIECE)
