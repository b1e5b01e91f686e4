"""How much a site lets each sender ask, so that nobody can fill its log, terminal or memory.

docs/reference/network.md states these limits for users.
"""

import time

# Each analyst's requests to run a study. Its requests for the status have as much again.
REQUESTS_AT_ONCE = 1000
SECONDS_PER_REQUEST = 5
# A large study writes more into the log, and counts once more for each so many bytes.
BYTES_PER_REQUEST = 64 * 2**10
RUNS_AT_ONCE = 16
# Reports of messages that no analyst answers for, from all senders together.
REPORTS_AT_ONCE = 100
SECONDS_PER_REPORT = 60


class Allowance:
    """A token bucket: it holds at most `most`, starts full, and gains one every `seconds`."""

    def __init__(self, most: int, seconds: float) -> None:
        self._most = most
        self._seconds = seconds
        self._left = float(most)
        self._counted_at = time.monotonic()

    def seconds_to_wait(self) -> float:
        """Return how long it is until there is one to take, which is 0 if there is one now."""
        now = time.monotonic()
        self._left = min(self._left + (now - self._counted_at) / self._seconds, self._most)
        self._counted_at = now
        return max(1 - self._left, 0) * self._seconds

    def take(self, amount: int = 1) -> bool:
        """Take an amount, unless there is not even one. What is lacking is owed."""
        if self.seconds_to_wait():
            return False
        self._left -= amount
        return True
