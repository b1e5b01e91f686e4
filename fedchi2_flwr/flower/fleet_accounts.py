"""What became of each modelled device in each round, and the report and advice that follow.

A *round* asks some devices for their values once: a secure sum with all its exchanges, or one plain
exchange. Each round has its own record, so nothing that comes later can erase a loss.

Training and the sums of a test are the run's *work*. Evaluations, queries and preparations cost
time and bytes too, but decide who finished only in a run that has no work.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from statistics import median
from typing import Literal

from fedchi2_flwr.results.fleet_report import KindReport
from fedchi2_flwr.secagg.sealing import MIN_KEEPERS
from fedchi2_flwr.simulation.devices import Device

Purpose = Literal["train", "sum", "other"]


class Loss(Enum):
    """Why the server got no answer."""

    LATE = "missed the deadline"
    LEFT = "left"
    OUT_OF_MEMORY = "ran out of memory"
    FAILED = "failed"


@dataclass
class Account:
    """What one device has used so far. If it has left, `left_in` is the latest round of work."""

    client: int
    device: Device
    bytes_up: int = 0
    bytes_down: int = 0
    cpu_seconds: float = 0.0
    slowest_reply_seconds: float = 0.0
    peak_memory_mb: float = 0.0
    left_in: int | None = None


@dataclass
class FleetRound:
    """One round, by node id.

    Attributes
    ----------
    counted
        Those whose values are in the unmasked sum, or whose plain reply arrived in time.
    awaited
        Those whose reply the simulation itself still owes.
    losses
        Each device's first loss.
    """

    purpose: Purpose
    asked: set[int]
    counted: set[int] = field(default_factory=set)
    keepers: set[int] = field(default_factory=set)
    awaited: set[int] = field(default_factory=set)
    losses: dict[int, Loss] = field(default_factory=dict)

    def all_losses(self) -> dict[int, Loss]:
        """Return the losses, with any reply that never came as a failure."""
        return dict.fromkeys(self.awaited, Loss.FAILED) | self.losses


class Accounts:
    """The devices and the rounds of one run."""

    def __init__(self) -> None:
        # Under `flwr run` node ids are random, and only a reply says which client a node is.
        self.by_node: dict[int, Account] = {}
        self.devices: Sequence[Device] = ()
        self.rounds: list[FleetRound] = []
        self.work: list[FleetRound] = []

    def begin(self, purpose: Purpose, asked: set[int]) -> FleetRound:
        """Begin a round."""
        begun = FleetRound(purpose, asked)
        self.rounds.append(begun)
        if purpose != "other":
            self.work.append(begun)
        return begun

    def gone(self) -> set[int]:
        """Return the nodes whose devices have left."""
        return {node for node, each in self.by_node.items() if each.left_in is not None}

    def has_answer(self) -> bool:
        """A test needs its last sum. Training has a new model if any round gave one."""
        if not self._deciding:
            return False
        last = self._deciding[-1]
        if last.purpose == "train":
            return any(each.counted for each in self.work if each.purpose == "train")
        return bool(last.counted)

    def finishers(self) -> set[int]:
        """Return the nodes that counted whenever they were asked, and stayed to the last round."""
        counted: set[int] = set()
        missed: set[int] = set()
        for each in self._deciding:
            counted |= each.counted
            missed |= each.asked - each.counted
        for node, account in self.by_node.items():
            if account.left_in is not None and account.left_in < len(self.work) - 1:
                missed.add(node)
        return counted - missed

    def kind_report(self, kind: str) -> KindReport:
        """Return how the devices of one kind fared."""
        accounts = {node: each for node, each in self.by_node.items() if each.device.kind == kind}
        nodes = set(accounts)
        rounds = self._deciding
        asked = nodes & set().union(*(each.asked for each in rounds))
        counted = nodes & set().union(*(each.counted for each in rounds))
        finished = nodes & self.finishers()
        reasons = {node: loss for node, loss in self._reasons().items() if node in nodes - finished}
        losses = Counter(reasons.values())
        in_vain = asked - finished - reasons.keys()
        devices = sum(device.kind == kind for device in self.devices)
        training = [each for each in rounds if each.purpose == "train"]
        typical = [accounts[node] for node in counted]
        return KindReport(
            kind=kind,
            devices=devices,
            finished=len(finished),
            late=losses[Loss.LATE],
            left=losses[Loss.LEFT],
            out_of_memory=losses[Loss.OUT_OF_MEMORY],
            failed=losses[Loss.FAILED],
            in_vain=len(in_vain),
            not_asked=devices - len(finished) - len(reasons) - len(in_vain),
            updates_asked=sum(len(each.asked & nodes) for each in training),
            updates_counted=sum(len(each.counted & nodes) for each in training),
            keepers=len(self._last_keepers() & nodes),
            bytes_up=_median([each.bytes_up for each in typical]),
            bytes_down=_median([each.bytes_down for each in typical]),
            cpu_seconds=_median([each.cpu_seconds for each in typical]),
            slowest_reply_seconds=max(
                (each.slowest_reply_seconds for each in accounts.values()), default=0.0
            ),
            peak_memory_mb=max((each.peak_memory_mb for each in accounts.values()), default=0.0),
        )

    def advice_on_losses(self, failed: FleetRound, deadline: float) -> Iterator[str]:
        """Say what the fleet cost a round that failed, and which setting changes that."""
        # A test never asks a device again, so the losses of its earlier sums count too.
        rounds = self.work if failed.purpose == "sum" else [failed]
        lost: dict[Loss, list[Account]] = {loss: [] for loss in Loss}
        for node, loss in _first_losses([each.losses for each in rounds]).items():
            if loss is not Loss.FAILED:
                lost[loss].append(self.by_node[node])
        if causes := [f"{len(lost[loss])} {loss.value}" for loss in Loss if lost[loss]]:
            yield f"Of the modelled devices, {', '.join(causes)}"
        if lost[Loss.LATE]:
            slowest = max(each.slowest_reply_seconds for each in lost[Loss.LATE])
            yield (
                f"Raise deadline, which is {deadline:g} s: the slowest reply so far took "
                f"{slowest:.3g} s"
            )
        if lost[Loss.OUT_OF_MEMORY]:
            most = max(each.peak_memory_mb for each in lost[Loss.OUT_OF_MEMORY])
            yield f"Raise memory-mb in devices: a reply needed {most:,.0f} MB"
        if leavers := [each.device for each in lost[Loss.LEFT] if each.device.profile.leaving]:
            yield f"To keep them, set devices, as in '{leavers[0].kind}: leaving=0'"

    def advice_on_keepers(self, failed: FleetRound) -> Iterator[str]:
        """Say how to make more devices willing, if too few of those that stayed are."""
        stayed = (failed.asked - failed.all_losses().keys()) & self.by_node.keys()
        devices = [self.by_node[node].device for node in sorted(stayed)]
        declining = [device.kind for device in devices if not device.profile.keeper]
        if declining and len(devices) - len(declining) < MIN_KEEPERS:
            yield f"In a fleet, devices says who is willing, as in '{declining[0]}: keeper=true'"

    @property
    def _deciding(self) -> list[FleetRound]:
        return self.work or self.rounds

    def _reasons(self) -> dict[int, Loss]:
        """Return, for each device that has one, the first loss that kept its values out."""
        costly = [
            {node: loss for node, loss in each.all_losses().items() if node not in each.counted}
            for each in self._deciding
        ]
        gone = dict.fromkeys(self.gone(), Loss.LEFT)
        # A device that misses a preparation, such as Paillier's key, is never asked to work.
        asked = set().union(*(each.asked for each in self._deciding))
        anywhere = _first_losses([each.all_losses() for each in self.rounds])
        before_work = {node: loss for node, loss in anywhere.items() if node not in asked}
        return _first_losses([*costly, gone, before_work])

    def _last_keepers(self) -> set[int]:
        kept = [each.keepers for each in self.work if each.counted and each.keepers]
        return kept[-1] if kept else set()


def _first_losses(in_order: Sequence[Mapping[int, Loss]]) -> dict[int, Loss]:
    first: dict[int, Loss] = {}
    for losses in reversed(in_order):
        first.update(losses)
    return first


def _median(values: Sequence[float]) -> float | None:
    return float(median(values)) if values else None
