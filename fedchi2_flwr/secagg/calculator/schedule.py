"""Which exchange does what, for the stages that the keepers work on together.

Exchanges are counted from 0. In exchange t a keeper first finishes every array of depth t, from
what the others sent in the exchange before. It then sends what the next arrays need:

    in exchange t, for                    a and b send                 c sends
    a product of depth t + 1              their masked factors         b's part of a triple
    a floor of depth t + 2                their lookup, to c
    a floor of depth t + 1                                             its padded result, to a
    the results, if t is `asking`         their lookups, to c
    the results, if t is the last                                      what is opened, to all
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from fedchi2_flwr.secagg.calculator.program import Stage
from fedchi2_flwr.secagg.calculator.sealed_array import ArrayKind, Sealed
from fedchi2_flwr.wire import codec


def register_of(program: int, name: str) -> str:
    """Return the name of a program's register among those of all programs."""
    return f"{program}/{name}"


class Schedule:
    """The arrays that some stages need, each listed after its operands.

    Attributes
    ----------
    arrays
        All of them. An array's place in this list is its number.
    registers
        For each array that is a register, its name among those of all programs.
    kept
        The arrays that outlast the stages, by their register.
    asking
        The exchange in which a and b send their lookups for the results.
    exchanges
        How many there are in all.
    """

    def __init__(self, stages: Mapping[int, Stage]) -> None:
        self.stages = list(stages.values())
        self.arrays: list[Sealed] = []
        self.number: dict[Sealed, int] = {}
        self.registers: dict[Sealed, str] = {}
        self.kept: dict[str, Sealed] = {}
        for program, stage in stages.items():
            for root in (*_results(stage), *stage.kept.values()):
                self._list(root, program)
            self.kept |= {register_of(program, name): kept for name, kept in stage.kept.items()}

        depths = [value.depth for stage in self.stages for value in _results(stage)]
        kept_depths = [kept.depth - 1 for kept in self.kept.values()]
        self.asking = max([0, *depths, *kept_depths])
        self.exchanges = self.asking + 2

    def at_depth(self, depth: int, kind: ArrayKind | None = None) -> list[Sealed]:
        """Return the arrays of one depth in their order, or those of one kind."""
        return [array for array in self._by_depth[depth] if kind in (None, array.kind)]

    def is_needed_after(self, array: Sealed, exchange: int) -> bool:
        """Say whether a later exchange works on the array."""
        return self._last_use[array] > exchange

    @cached_property
    def fingerprint(self) -> bytes:
        """A hash of the public numbers. Keepers that derived different ones share no key."""
        digest = hashlib.sha256()
        for array in self.arrays:
            operands = [self.number[operand] for operand in array.operands]
            facts = array.kind, array.shape, operands, array.name, array.guard_bits
            digest.update(codec.encode(facts))
            if array.public is not None:
                digest.update(array.public.astype("<f8").tobytes())
        return digest.digest()

    @cached_property
    def _by_depth(self) -> dict[int, list[Sealed]]:
        by_depth = defaultdict(list)
        for array in self.arrays:
            by_depth[array.depth].append(array)
        return by_depth

    @cached_property
    def _last_use(self) -> dict[Sealed, int]:
        last_use = {array: array.depth for array in self.arrays}
        uses = [
            (operand, user.exchange_of_use) for user in self.arrays for operand in user.operands
        ]
        uses += [(value, self.asking) for stage in self.stages for value in _results(stage)]
        uses += [(kept, self.exchanges - 1) for kept in self.kept.values()]
        for array, exchange in uses:
            last_use[array] = max(last_use[array], exchange)
        return last_use

    def _list(self, root: Sealed, program: int) -> None:
        """Add an array after all that it rests on. A long chain would be too deep to recurse."""
        waiting = [root]
        while waiting:
            array = waiting[-1]
            unlisted = [operand for operand in array.operands if operand not in self.number]
            if unlisted:
                waiting += unlisted
                continue
            waiting.pop()
            if array not in self.number:
                self.number[array] = len(self.arrays)
                self.arrays.append(array)
                if array.kind is ArrayKind.REGISTER:
                    self.registers[array] = register_of(program, array.name)


def _results(stage: Stage) -> Iterator[Sealed]:
    yield from (check.value for check in stage.checks)
    yield from (opening.value for opening in stage.openings)
