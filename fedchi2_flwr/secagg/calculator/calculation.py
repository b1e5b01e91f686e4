"""Where a study's programs stand, given all that the keepers have opened so far.

A program's course depends only on what was opened. So any party can run it again from the start,
hand it those results, and arrive at the same request as every other party. Nothing else has to be
stored or sent.

The programs of one study keep in step. While any of them has a stage, those stages share their
exchanges. Then all that are not done share the next sum.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg.calculator import ring
from fedchi2_flwr.secagg.calculator.program import Program, Stage, Sum, register_of_total
from fedchi2_flwr.secagg.calculator.schedule import Schedule, register_of
from fedchi2_flwr.secagg.calculator.sealed_array import Array
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.wire import codec

# What each stage opened, from the first stage of the first sum on.
Openings = tuple[bytes, ...]
StartProgram = Callable[[], Program[Any]]

# For each check its verdicts, and then for each opening its multiples, one stage after another.
_RESULTS = msgspec.msgpack.Decoder(tuple[bytes, ...])
_MULTIPLE_BYTES = 16
_DOES_NOT_FIT = "what the keepers opened does not fit the plan"


class _Replay:
    """The programs, run up to the first request that `openings` does not answer."""

    def __init__(self, programs: Sequence[StartProgram], openings: Openings) -> None:
        self._running = [start() for start in programs]
        self._requests: dict[int, Sum | Stage] = {}
        self.outcomes: dict[int, Any] = {}
        self.sums_taken = 0
        for number in range(len(programs)):
            self._advance(number)
        for results in openings:
            if not self.stages:
                self.take_sum()
            self._take_results(results)

    @property
    def stages(self) -> dict[int, Stage]:
        return {number: ask for number, ask in self._requests.items() if isinstance(ask, Stage)}

    @property
    def sums(self) -> dict[int, Sum]:
        return {number: ask for number, ask in self._requests.items() if isinstance(ask, Sum)}

    def take_sum(self) -> None:
        self.sums_taken += 1
        for number in self.sums:
            self._advance(number)
        if not self.stages:
            raise MessageError(_DOES_NOT_FIT)

    def _take_results(self, encoded: bytes) -> None:
        stages = self.stages
        results = list(codec.decode(_RESULTS, encoded))
        if len(results) != sum(len(own.checks) + len(own.openings) for own in stages.values()):
            raise MessageError(_DOES_NOT_FIT)
        for number, stage in stages.items():
            _fill_in(stage, results)
            self._advance(number)

    def _advance(self, number: int) -> None:
        try:
            self._requests[number] = next(self._running[number])
        except StopIteration as finished:
            self._requests.pop(number, None)
            self.outcomes[number] = finished.value


class Calculation:
    """One sum of a study's programs, and the stages that follow it.

    Building it raises MessageError unless `earlier` ends exactly where a sum is due.

    Attributes
    ----------
    sums
        What each program asks of the sites, by its number. One that is done asks nothing.
    number
        How many sums of the programs came before.
    start
        Where its values begin among the round's sealed ones, or None if they are the last.
    """

    def __init__(
        self, programs: Sequence[StartProgram], earlier: Openings, start: int | None = None
    ) -> None:
        self._programs = programs
        self.start = start
        self.earlier = earlier
        replay = _Replay(programs, earlier)
        if replay.stages or not replay.sums:
            raise MessageError(_DOES_NOT_FIT)
        self.sums = replay.sums
        self.number = replay.sums_taken
        self._latest: tuple[Openings, Schedule | None] | None = None

    @cached_property
    def length(self) -> int:
        """How many sealed values each site uploads."""
        parts = (part for own in self.sums.values() for part in own.parts.values())
        return sum(map(ring.length_of, parts))

    @property
    def stretch(self) -> slice:
        """Where its values lie among the round's sealed ones."""
        if self.start is None:
            return slice(-self.length, None)
        return slice(self.start, self.start + self.length)

    def upload(self, site: object) -> Words:
        """Return one site's sealed values. Raise RecordsError if one is beyond its limit."""
        encoded = []
        for own in self.sums.values():
            terms = own.terms(site)
            encoded += [ring.in_limbs(terms[name], part) for name, part in own.parts.items()]
        return np.hstack(encoded)

    def totals(self, limbs: Array) -> dict[str, Array]:
        """Return each part's register, given integers for the total's limbs or their halves."""
        registers = {}
        start = 0
        for number, own in self.sums.items():
            for name, part in own.parts.items():
                end = start + ring.length_of(part)
                register = register_of(number, register_of_total(name))
                registers[register] = ring.from_limbs(limbs[start:end], part)
                start = end
        return registers

    def is_replaced(self, register: str) -> bool:
        """Say whether a register holds a total of an earlier sum that this one puts an end to."""
        prefixes = tuple(register_of(number, register_of_total("")) for number in self.sums)
        return register.startswith(prefixes)

    def schedule(self, openings: Openings) -> Schedule | None:
        """Return the work that follows all these `openings`, or None if this sum has no more."""
        if self._latest is None or self._latest[0] != openings:
            stages = self._replay(openings).stages
            self._latest = openings, Schedule(stages) if stages else None
        return self._latest[1]

    def outcomes(self, openings: Openings) -> list[Any] | None:
        """Return what each program ended with, or None if one of them goes on."""
        return outcomes(self._programs, openings)

    def _replay(self, openings: Openings) -> _Replay:
        if openings[: len(self.earlier)] != self.earlier:
            raise MessageError(_DOES_NOT_FIT)
        replay = _Replay(self._programs, openings)
        if openings == self.earlier:
            replay.take_sum()
        if replay.sums_taken != self.number + 1:
            raise MessageError(_DOES_NOT_FIT)
        return replay


def outcomes(programs: Sequence[StartProgram], openings: Openings) -> list[Any] | None:
    """Return what each program ended with, or None if one of them goes on."""
    done = _Replay(programs, openings).outcomes
    if len(done) < len(programs):
        return None
    return [done[number] for number in range(len(programs))]


def encoded_results(stages: Sequence[Stage]) -> bytes:
    """Return the results that have been filled into these stages, as they are published."""
    results = []
    for stage in stages:
        results += [check.passed.tobytes() for check in stage.checks]
        for opening in stage.openings:
            multiples = opening.multiples[opening.is_open].tolist()
            as_bytes = (each.to_bytes(_MULTIPLE_BYTES, "little", signed=True) for each in multiples)
            results.append(b"".join(as_bytes))
    return codec.encode(results)


def _fill_in(stage: Stage, results: list[bytes]) -> None:
    """Give the stage's checks and openings their results, which are taken off the list."""
    for check in stage.checks:
        verdicts = np.frombuffer(results.pop(0), np.uint8)
        if verdicts.size != check.passed.size:
            raise MessageError(_DOES_NOT_FIT)
        check.passed = verdicts.astype(bool).reshape(check.passed.shape)
    for opening in stage.openings:
        data = results.pop(0)
        is_open = opening.is_open
        if len(data) != _MULTIPLE_BYTES * is_open.sum():
            raise MessageError(_DOES_NOT_FIT)
        multiples = np.zeros(is_open.shape, object)
        multiples[is_open] = [
            int.from_bytes(data[start : start + _MULTIPLE_BYTES], "little", signed=True)
            for start in range(0, len(data), _MULTIPLE_BYTES)
        ]
        opening.multiples = multiples
