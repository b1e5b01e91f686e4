"""The rule for a numeric column of a Table 1: when a group's mean and SD may be opened.

A group's n, sum and sum of squares are three equations in its values. They must not give away one
person's value, or a small count. That can happen in two ways, and the keepers test each group for
both. The examples have k = 5. `site.mean_guards` works out what a site adds.

Few values
----------
With 70 zeros, 19 ones and one 2, the sum of squares less the sum is 2: exactly one record has a 2.
So a group has *few values* if fewer than k records differ from its two commonest. It is then
withheld, unless each site has at least k records of each of its values::

    records with 0, 1, 2, 3
    70, 19,  1,  0              withheld
    70, 19,  2,  2              withheld
    70, 19,  4,  1              opened: other counts have the same sums
     1,  1,  1,  0              withheld, like any group of fewer than k values
    70, 19,  0,  0              opened if no site has 1 to 4 of either

Sites cannot compare their values. So each counts its records by the remainder of their digits
modulo a prime, and the keepers try every pair of remainders. Values that share a remainder are
taken for one, which can only withhold more.

Far values
----------
Among stays of 1 to 12 days, one of 412 makes nearly all of the SD, and can be read from it. So a
group is withheld if 1 to k - 1 records lie so far out that all the others add little to the spread.

Nobody may learn the scale, so the keepers try every one: each *rung* of a ladder is twice as far
out as the last. For each rung, a site counts its records that are that far out. It also gives the
*cover* of those that are nearer: their sum of squares, in units of a fixed share of the rung's
square. One far record needs four units of cover, two need three, three need two, and more need one.

There are two ladders. One measures from the site's own median, and the other from zero, for sites
with too few records to have a middle.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.scope import SuppressedBlock
from fedchi2_flwr.secagg.range_check import Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block

# A prime, and so no divisor of any power of ten: the remainders do not depend on the unit.
REMAINDERS = 23
# The rungs are 2^-60, 2^-59, ... 2^50, which spans all differences of the numbers that are summed.
LOWEST_RUNG = -60
RUNGS = 111
# A rung's word is its far records, plus its units of cover times this.
UNIT_OF_COVER = 2**32
FULL_COVER = 4

# The block's first rows, which are tested and never opened. The group's n and its sums follow.
_RARE = 0
_BY_REMAINDER = slice(1, 1 + REMAINDERS)
_LADDERS = slice(_BY_REMAINDER.stop, _BY_REMAINDER.stop + 2 * RUNGS)
GUARD_ROWS = _LADDERS.stop

_PAIRS = np.triu_indices(REMAINDERS, 1)
# Far records with some cover, but too little.
_THINLY_COVERED = [
    (far, cover) for cover in range(1, FULL_COVER) for far in range(1, FULL_COVER - cover + 1)
]


@dataclass(frozen=True)
class MeanSuppression:
    """The `SuppressionRule` for a numeric column. It withholds groups, which are its columns."""

    block: Block

    @property
    def question_counts(self) -> tuple[int, int]:
        """The first probe has two questions for each group, and the second one."""
        return 2 * self.block.columns, self.block.columns

    @property
    def flag_count(self) -> int:
        """One flag for each group."""
        return self.block.columns

    @property
    def value_count(self) -> int:
        """Each group's n and sums, with zeros for what is withheld."""
        return (self.block.rows - GUARD_ROWS) * self.block.columns

    @property
    def tested_values(self) -> int:
        """Each pair of remainders, and each rung, which takes about twice the usual tags."""
        return (len(_PAIRS[0]) + 2 * 2 * RUNGS) * self.block.columns

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask of each group whether it has few values, and whether it has far ones."""
        by_remainder = cells[0, _BY_REMAINDER]
        others = by_remainder.sum(axis=0) - by_remainder[_PAIRS[0]] - by_remainder[_PAIRS[1]]
        ladders = cells[0, _LADDERS]
        too_thin = [far + cover * UNIT_OF_COVER for far, cover in _THINLY_COVERED if far < k]
        return _probe(k, [_Question(others, True, [0]), _Question(ladders, True, too_thin)])

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask of a group with few values whether no site has a rare one.

        Where the first verdict leaves no need for an answer, a zero is tested in its place, so that
        the keepers learn nothing from it.
        """
        has_few, has_far = first.reshape(2, -1)
        rare = cells[:, _RARE] * (has_few & ~has_far)
        return _probe(k, [_Question(rare, False, [0])])

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Open n and the sums of each group that passed both probes."""
        _, has_far = first.reshape(2, -1)
        withheld = has_far | ~second
        return withheld, (cells[0, GUARD_ROWS:] * ~withheld).ravel()

    def suppressed(self, flags: Counts, values: Counts) -> SuppressedBlock:
        """Give the opened flags and values their single layer."""
        return SuppressedBlock(
            withheld=flags[None] > 0, cells_checked=np.ones(1, bool), values=values[None]
        )


class _Question(NamedTuple):
    """Whether any of a group's `words` is small, if that is asked, or among the `targets`.

    `words` has a column for each group.
    """

    words: Words
    asks_if_small: bool
    targets: Sequence[int]


def _probe(k: int, questions: Sequence[_Question]) -> Probe:
    """Ask each question of each group. The verdict has a row for each question."""
    values, groups = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)]
    singles, targets, single_groups = [], [], []
    for number, question in enumerate(questions):
        rows, columns = question.words.shape
        words = question.words.ravel()
        places = np.tile(number * columns + np.arange(columns), rows)
        if question.asks_if_small:
            values.append(words)
            groups.append(places)
        singles.append(np.tile(words, len(question.targets)))
        targets.append(np.repeat(np.array(question.targets, np.uint64), len(words)))
        single_groups.append(np.tile(places, len(question.targets)))
    return Probe(
        values=np.concatenate(values),
        groups=np.concatenate(groups),
        below=k,
        singles=np.concatenate(singles),
        targets=np.concatenate(targets),
        single_groups=np.concatenate(single_groups),
    )
