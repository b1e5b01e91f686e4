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

Sums that stay sealed
---------------------
A group that passes both tests may still have to keep its exact sums sealed, and have them rounded
by `summands.rounded_means`:

    the group has                       n           mean and SD
    1 to k - 1 missing values           a range     rounded
    numbers that the study made up      opened      rounded
    neither                             opened      exact

A hidden n must not follow from the fact that the mean passed. So the mean is withheld if the group
is so small that some candidate for n could not have passed, and also if it has few values, whose SD
follows from n and the mean. The keepers learn a rounded mean, so it is withheld too if some site
*objects*, because its operator approved the study without being told of that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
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
_MISSING, _OBJECTS, _RARE = range(3)
_BY_REMAINDER = slice(3, 3 + REMAINDERS)
_LADDERS = slice(_BY_REMAINDER.stop, _BY_REMAINDER.stop + 2 * RUNGS)
GUARD_ROWS = _LADDERS.stop
_N = GUARD_ROWS

_PAIRS = np.triu_indices(REMAINDERS, 1)
# Far records with some cover, but too little.
_THINLY_COVERED = [
    (far, cover) for cover in range(1, FULL_COVER) for far in range(1, FULL_COVER - cover + 1)
]


class MeanFlags(NamedTuple):
    """What became of each group. If it is neither withheld nor rounded, its sums were opened."""

    is_withheld: Bits
    is_rounded: Bits
    has_hidden_n: Bits
    # It is withheld, and would have been rounded if no site had objected.
    lacks_approval: Bits


@dataclass(frozen=True)
class MeanSuppression:
    """The `SuppressionRule` for a numeric column. It withholds groups, which are its columns."""

    block: Block
    # Whether the study made the numbers up, so that no group's exact sums are opened.
    rounds_all: bool = False

    @property
    def question_counts(self) -> tuple[int, int]:
        """The first probe has three questions for each group, and the second four."""
        return 3 * self.block.columns, 4 * self.block.columns

    @property
    def flag_count(self) -> int:
        """For each group: is it withheld, does it need rounding, and is its n hidden."""
        return 3 * self.block.columns

    @property
    def value_count(self) -> int:
        """Each group's n and sums, with zeros for what is withheld."""
        return (self.block.rows - GUARD_ROWS) * self.block.columns

    @property
    def tested_values(self) -> int:
        """Each pair of remainders, and each rung, which takes about twice the usual tags."""
        return (len(_PAIRS[0]) + 2 * 2 * RUNGS) * self.block.columns

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask of each group whether it has few values, far ones, and a few missing ones."""
        by_remainder = cells[0, _BY_REMAINDER]
        others = by_remainder.sum(axis=0) - by_remainder[_PAIRS[0]] - by_remainder[_PAIRS[1]]
        ladders = cells[0, _LADDERS]
        too_thin = [far + cover * UNIT_OF_COVER for far, cover in _THINLY_COVERED if far < k]
        missing = _Question(cells[:, _MISSING], True, range(k, least_open_count(k)))
        return _probe(
            k, [_Question(others, True, [0]), _Question(ladders, True, too_thin), missing]
        )

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask of each group whether no value is rare, it is tiny, it is empty, and no site objects.

        Where the first verdict leaves no need for an answer, a zero is tested in its place, so that
        the keepers learn nothing from it.
        """
        has_few, has_far, lacks_a_few = first.reshape(3, -1)
        may_pass = ~has_far & ~(has_few & lacks_a_few)
        rare = cells[:, _RARE] * (may_pass & has_few)
        size = (cells[:, _N] + cells[:, _MISSING]) * (may_pass & lacks_a_few)
        # It takes k + 2 numbers for k to differ from the two commonest.
        tiny_sizes = range(1, k + 2 + least_open_count(k) - 1)
        n = cells[:, _N] * (may_pass & self.rounds_all)
        objections = cells[:, _OBJECTS] * (may_pass & (lacks_a_few | self.rounds_all))
        questions = [(rare, [0]), (size, tiny_sizes), (n, [0]), (objections, [0])]
        return _probe(k, [_Question(words, False, targets) for words, targets in questions])

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Open n unless it is hidden, and the sums unless they are to be rounded."""
        has_few, has_far, lacks_a_few = first.reshape(3, -1)
        none_is_rare, is_tiny, is_empty, none_objects = second.reshape(4, -1)
        passes = ~has_far & ~(has_few & lacks_a_few) & none_is_rare & ~is_tiny
        needs_rounding = passes & (lacks_a_few | (self.rounds_all & ~is_empty))
        is_withheld = ~passes | (needs_rounding & ~none_objects)
        has_hidden_n = ~is_withheld & lacks_a_few

        n = cells[0, _N] * ~(is_withheld | has_hidden_n)
        sums = cells[0, _N + 1 :] * ~(is_withheld | needs_rounding)
        return np.concatenate([is_withheld, needs_rounding, has_hidden_n]), np.append(n, sums)

    def flags_in(self, opened: SuppressedBlock) -> MeanFlags:
        """Read the opened flags. A rule around this one withholds a group by setting them all."""
        is_withheld, needs_rounding, has_hidden_n = opened.withheld.reshape(3, -1)
        return MeanFlags(
            is_withheld=is_withheld,
            is_rounded=needs_rounding & ~is_withheld,
            has_hidden_n=has_hidden_n & ~is_withheld,
            lacks_approval=is_withheld & needs_rounding & ~has_hidden_n,
        )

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
