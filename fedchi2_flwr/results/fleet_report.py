"""What a run cost on a simulated fleet of devices."""

from collections.abc import Iterator
from dataclasses import dataclass

from fedchi2_flwr.render.document import Fact

_MODELLED = (
    "The devices are modelled, not real: this machine's CPU time and the messages' real bytes are "
    "charged to a simulated clock. Starting Python and reading the data are left out."
)
_LEFT_AT_ONCE = (
    "The devices that left were all due to leave in the first round. To spread that over the run, "
    "pass rounds to fleet.grid."
)


@dataclass(frozen=True, kw_only=True)
class KindReport:
    """How the devices of one kind fared.

    Attributes
    ----------
    kind, devices
        The kind's name, and how many the fleet has of it.
    finished
        How many had their values count in every round that asked for them, and did not leave
        before the last. A round is a sum of a test or a round of training, and no evaluation.
    late, left, out_of_memory, failed
        Why others did not finish, by the first such loss of each.
    in_vain, not_asked
        The rest: those who answered but were in a round that failed, or refused, and those that no
        round asked.
    updates_asked, updates_counted
        Over all rounds of training. An update counts if it is in a sum that was unmasked or, in
        clear, if it arrived in time.
    keepers
        How many were keepers of the last sum that had any.
    bytes_up, bytes_down, cpu_seconds
        For the whole run, the median over those whose values ever counted. None if there are none.
    slowest_reply_seconds, peak_memory_mb
        The most that any one message took, even if the reply then came too late or never.
    """

    kind: str
    devices: int
    finished: int
    late: int
    left: int
    out_of_memory: int
    failed: int
    in_vain: int
    not_asked: int
    updates_asked: int
    updates_counted: int
    keepers: int
    bytes_up: float | None
    bytes_down: float | None
    cpu_seconds: float | None
    slowest_reply_seconds: float
    peak_memory_mb: float

    def __str__(self) -> str:
        counts = {
            "late": self.late,
            "left": self.left,
            "out of memory": self.out_of_memory,
            "failed": self.failed,
            "answered in vain": self.in_vain,
            "not asked": self.not_asked,
        }
        who = [f"{self.finished:,} of {self.devices:,} finished"]
        who += [f"{count:,} {reason}" for reason, count in counts.items() if count]
        sentences = [f"{self.kind}: {', '.join(who)}."]
        if self.updates_asked:
            sentences.append(f"{self.updates_counted:,} of {self.updates_asked:,} updates counted.")
        if self.keepers:
            sentences.append(f"Keepers: {self.keepers}.")
        if self.bytes_up is not None and self.bytes_down is not None:
            sentences.append(
                f"Median {self.bytes_up / 1e3:,.1f} kB up, {self.bytes_down / 1e3:,.1f} kB down, "
                f"{self.cpu_seconds:,.3f} s of CPU."
            )
        if self.peak_memory_mb:
            sentences.append(
                f"At most {self.slowest_reply_seconds:,.2f} s and {self.peak_memory_mb:,.0f} MB "
                "for a reply."
            )
        return " ".join(sentences)


@dataclass(frozen=True, kw_only=True)
class FleetReport:
    """A run on modelled devices. All its times are on the simulated clock.

    Attributes
    ----------
    seconds
        The time that the run took: all exchanges, one after the other, and the server's CPU.
    has_answer
        Whether a test's last sum came out or, in training, any update counted.
    server_seconds
        The server's part of the time.
    exchange_seconds
        Each exchange's part: its slowest reply, or the whole deadline if a reply was missing.
    deadline
        How long the server waited in each exchange, at most.
    finishers
        The clients that finished, by their places from 0: Flower's `partition-id`. In a test, they
        are those in the last sum.
    kinds
        How each kind of device fared.
    left_at_once
        Whether several rounds ran on a grid that expected one, and devices left.
    """

    seconds: float
    has_answer: bool
    server_seconds: float
    exchange_seconds: tuple[float, ...]
    deadline: float
    finishers: tuple[int, ...]
    kinds: tuple[KindReport, ...]
    left_at_once: bool

    def facts(self) -> Iterator[Fact]:
        """Describe the run, beginning with the warning that it is a model."""
        yield Fact("fleet", _MODELLED, is_prose=True)
        waited_out = self.exchange_seconds.count(self.deadline)
        outcome = "to the answer" if self.has_answer else "without an answer"
        time = (
            f"{self.seconds:,.1f} s {outcome}, with {self.server_seconds:,.1f} s of the "
            f"server's CPU. {waited_out} of {len(self.exchange_seconds)} exchanges lasted until "
            f"the deadline of {self.deadline:g} s."
        )
        yield Fact("time", time, is_prose=True)
        if self.left_at_once:
            yield Fact("leaving", _LEFT_AT_ONCE, is_prose=True)
        for kind in self.kinds:
            yield Fact("devices", str(kind), is_prose=True)

    def __str__(self) -> str:
        return "\n".join(fact.value for fact in self.facts())
