"""A round: one secure sum, which carries every release that is due.

A request names no release. It only fills in what the plan left open, and both sides derive the
round from the two. So a server cannot ask for anything that the site did not see at setup.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, MessageError
from fedchi2_flwr.releases.base import Opened, Release, Scope
from fedchi2_flwr.releases.noise import Budget
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.secagg.sealing import Form
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Question, SiteCounts, Source

RoundNumber = Annotated[int, Meta(ge=0)]


class Offer(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Sent at setup. A session that repeats a round under fresh keys begins at `first_round`."""

    plan: Plan
    quorum: Quorum
    first_round: RoundNumber = 0


class Request(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Sent with each round: its number, and what the earlier rounds found."""

    number: RoundNumber = 0
    levels: tuple[tuple[str, ...], ...] = ()
    # For each release that has a prelude, the values announced from it.
    announced: tuple[bytes, ...] = ()
    clients: int = 0


OFFERS = msgspec.msgpack.Decoder(Offer)
REQUESTS = msgspec.msgpack.Decoder(Request)


@dataclass(frozen=True, eq=False)
class Total:
    """What a round opened, and over how many clients."""

    plain: Counts = field(repr=False)
    sealed: Words = field(repr=False)
    squares: list[NDArray[Any]] = field(repr=False)  # Python integers, for each form
    clients: int
    keepers: int


class Round:
    """`plan_ahead` is the plan with all that is known by now: after discovery, with its levels."""

    def __init__(self, plan: Plan, quorum: Quorum, request: Request) -> None:
        """Raise MessageError unless the request fills in exactly what the plan left open."""
        self.plan, self.quorum, self.request = plan, quorum, request
        if plan.discovery and not request.number:
            self.plan_ahead = plan
            self._require(not request.levels)
            self._bind([[plan.discovery], list(plan.releases)], 0)
        else:
            self.plan_ahead = settled = plan.settled(request.levels)
            preludes = [release.prelude for release in settled.releases if release.prelude]
            both: list[list[Release]] = [preludes, list(settled.releases)]
            self._bind(list(filter(None, both)), request.number - bool(plan.discovery))
        self._layouts = [release.layout(scope) for release, scope in self._parts]
        self.layout = Layout(
            sum(part.plain for part in self._layouts), sum(part.sealed for part in self._layouts)
        )
        if self.layout.bytes > limits.MAX_MESSAGE_BYTES:
            raise InputError(
                f"each client would upload {self.layout.bytes / 2**20:,.0f} MiB, and the limit is "
                f"{limits.MAX_MESSAGE_BYTES // 2**20} MiB; use method 'sketch', or fewer columns "
                "or levels"
            )

    @property
    def question(self) -> Question:
        return self.plan_ahead.question

    @property
    def releases(self) -> list[Release]:
        return [release for release, _ in self._parts]

    @property
    def budgets(self) -> list[Budget]:
        return [release.budget for release in self.releases if release.budget]

    def contribute(self, source: Source) -> Vectors:
        site = SiteCounts(source, self.question, (t for r in self.releases for t in r.tables))
        return Vectors.joined([release.contribute(scope, site) for release, scope in self._parts])

    def forms(self, plain: Counts) -> list[Form]:
        """Derive what the keepers open from the opened part of the sum."""
        return [
            replace(release.form(scope, plain[opened]), offset=sealed.start)
            for (release, scope), (opened, sealed) in zip(self._parts, self._slices(), strict=True)
            if sealed.start < sealed.stop
        ]

    def split(self, total: Total) -> list[Opened]:
        """Return each release's part of the total."""
        squares, nothing = iter(total.squares), np.empty(0, object)
        return [
            Opened(
                *part,
                total.plain[opened],
                total.sealed[:, sealed],
                next(squares) if sealed.start < sealed.stop else nothing,
                total.clients,
            )
            for part, (opened, sealed) in zip(self._parts, self._slices(), strict=True)
        ]

    def _bind(self, stages: list[list[Release]], place: int) -> None:
        request, quorum = self.request, self.quorum
        self._require(place < len(stages))
        releases, self.is_last = stages[place], place == len(stages) - 1
        self._require(len(request.announced) == sum(bool(release.prelude) for release in releases))
        self._require(all(len(values) % 8 == 0 for values in request.announced))
        if request.announced:
            self._require(quorum.fewest <= request.clients <= quorum.started)
        announced = iter(request.announced)
        self._parts: list[tuple[Release, Scope]] = []
        for release in releases:
            data, clients = b"", quorum.started
            if release.prelude:
                data, clients = next(announced), request.clients
            earlier = np.frombuffer(data, "<i8")
            self._parts.append(
                (release, Scope(self.question, release.tables, quorum, clients, earlier))
            )

    def _slices(self) -> list[tuple[slice, slice]]:
        slices, plain, sealed = [], 0, 0
        for layout in self._layouts:
            slices.append(
                (slice(plain, plain + layout.plain), slice(sealed, sealed + layout.sealed))
            )
            plain, sealed = plain + layout.plain, sealed + layout.sealed
        return slices

    @staticmethod
    def _require(holds: bool) -> None:
        if not holds:
            raise MessageError("the request does not match the plan")
