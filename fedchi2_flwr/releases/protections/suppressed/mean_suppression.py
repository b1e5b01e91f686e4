"""The rule for a numeric column of a Table 1: when a group's mean and SD may be opened.

A group's n, sum and sum of squares are three equations in its values. They must not give away one
person's value, or a small count. That can happen in three ways, and the keepers test each group for
all. The examples have k = 5. `site.mean_guards` works out what a site adds.

Few values
----------
With 70 zeros, 19 ones and one 2, the sum of squares less the sum is 2: exactly one record has a 2.
So a group has *few values* if fewer than k records differ from its two commonest. It is then
withheld if some value is *rare*: if 1 to k - 1 records of all sites together have it. At k = 2
so is a value of two records, or else a rare value's count could only be 1.

Sites cannot compare their values. So each counts its records by the remainder of their digits
modulo a prime, and the keepers try every pair of remainders. Values that share a remainder are
taken for one, which can only withhold more.

To find a rare value, sites sort their records into buckets by a hash of the value, in many
different ways. A bucket's count is small only if a value is rare. A rare value is missed only if it
shares a bucket with a common one every time, which beside two common ones has a chance of 10^-15.

A short list
------------
Of doses of 10, 20, 40 and 80, only the counts 3, 2, 40, 30 have their sums. So if a group has at
most eight different values, and one is rare, its sums are rounded, no finer than the widest gap.
Other counts with the same sums are no excuse, since these rules might have withheld them::

    records at each value
    70, 19,  1,  0              withheld
    70, 19,  2,  2              withheld
     1,  1,  1,  0              withheld, like any group of fewer than k values
    70, 19,  4,  1              rounded
    70, 19,  5,  0              exact, however the sites share them

Twenty ages at five sites are no short list, though each site has only four. So the remainders are
put into twelve classes, and a list is short only if four of those are empty.

Far values
----------
Among stays of 1 to 12 days, one of 412 makes nearly all of the SD, and can be read from it. So a
group is withheld if 1 to k - 1 records lie so far out that all the others add little to the spread.

Nobody may learn the scale, so the keepers try every one: each *rung* of a ladder is twice as far
out as the last. For each rung, a site counts its records that are that far out. It also gives the
*cover* of those that are nearer: their sum of squares, in units of a fixed share of the rung's
square. One far record needs four units of cover, two need three, three need two, and more need one.

There are three ladders. The first measures from the site's median of the group. A site may have too
few records for a middle, so the second measures from its middle of all groups, and the third from
zero.

Sums that stay sealed
---------------------
A group that passes these tests may still have to keep its exact sums sealed, and have them rounded
by `summands.rounded_means`:

    the group has                       n           mean and SD
    1 to k - 1 missing values           a range     rounded
    numbers that the study made up      opened      rounded
    a short list with a rare value      opened      rounded
    none of these                       opened      exact

A hidden n must not follow from the fact that the mean passed. So the mean is withheld if the group
is so small that some candidate for n could not have passed, and also if it has few values, whose SD
follows from n and the mean. The keepers learn a rounded mean, so it is withheld too if some site
*objects*, because its operator approved the study without being told of that.

A withheld mean leaves n open, unless n or the number of missing values is small.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.protections.suppressed.table1_suppression import padding_words
from fedchi2_flwr.releases.scope import SuppressedBlock
from fedchi2_flwr.secagg.range_check import Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.means import DECIMALS
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block

# A prime, and so no divisor of any power of ten: the remainders do not depend on the unit.
REMAINDERS = 23
# A site with more different numbers than this is *varied*, and fills no buckets.
LONGEST_LIST = 8
# Records are sorted in so many ways, each time into so many buckets.
SORTINGS = 24
BUCKETS = 8
# The rungs are 2^-60, 2^-59, ... 2^50, which spans all differences of the numbers that are summed.
LOWEST_RUNG = -60
RUNGS = 111
# A rung's word is its far records, plus its units of cover times this.
UNIT_OF_COVER = 2**32
FULL_COVER = 4

# The block's first rows, which are tested and never opened. The group's n and its sums follow.
_MISSING, _OBJECTS, _VARIED = range(3)
_BY_REMAINDER = slice(3, 3 + REMAINDERS)
_BY_BUCKET = slice(_BY_REMAINDER.stop, _BY_REMAINDER.stop + SORTINGS * BUCKETS)
_LADDERS = slice(_BY_BUCKET.stop, _BY_BUCKET.stop + 3 * RUNGS)
GUARD_ROWS = _LADDERS.stop
_N = GUARD_ROWS

_PAIRS = np.triu_indices(REMAINDERS, 1)
# Each remainder's class, chosen so that the whole numbers from 0 to 11 have one each.
_CLASSES = 12
_CLASS_OF = np.arange(REMAINDERS) * pow(10, -DECIMALS, REMAINDERS) % REMAINDERS % _CLASSES
# A row for each set of classes that the longest list could leave empty, with 1 at its remainders.
_LEFT_EMPTY = np.array(
    [np.isin(_CLASS_OF, empty) for empty in combinations(range(_CLASSES), _CLASSES - LONGEST_LIST)],
    np.uint64,
)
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
    # It is withheld, but its n was opened.
    has_only_n: Bits
    # It is rounded, and more coarsely, since it has a short list.
    is_short: Bits


class _FirstVerdict(NamedTuple):
    """What the keepers know of each group after the first probe."""

    has_few: Bits
    lacks_a_few: Bits
    has_small_n: Bits
    none_is_varied: Bits

    @classmethod
    def of(cls, verdict: Bits) -> "_FirstVerdict":
        return cls(*verdict.reshape(len(cls._fields), -1))

    @property
    def may_pass(self) -> Bits:
        """Few values fail if n is hidden, or if a varied site has left them out of the buckets."""
        return ~(self.has_few & (self.lacks_a_few | ~self.none_is_varied))

    @property
    def may_be_short(self) -> Bits:
        """Whether it is still open if the group has a short list, of more than few values."""
        return self.none_is_varied & ~self.has_few


@dataclass(frozen=True)
class MeanSuppression:
    """The `SuppressionRule` for a numeric column. It withholds groups, which are its columns."""

    block: Block
    # Whether the study made the numbers up, so that no group's exact sums are opened.
    rounds_all: bool = False

    @property
    def question_counts(self) -> tuple[int, int]:
        """The first probe has four questions for each group, and the second has six."""
        return 4 * self.block.columns, 6 * self.block.columns

    @property
    def flag_count(self) -> int:
        """For each group: is it withheld, is it to be rounded, is its n hidden, is it short."""
        return 4 * self.block.columns

    @property
    def value_count(self) -> int:
        """Each group's n and sums, with zeros for what is withheld."""
        return (self.block.rows - GUARD_ROWS) * self.block.columns

    @property
    def tested_values(self) -> int:
        """The second probe's buckets, rungs at about twice the usual tags, and classes at one."""
        return (SORTINGS * BUCKETS + 2 * 3 * RUNGS + len(_LEFT_EMPTY) // 4) * self.block.columns

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask the questions of `_FirstVerdict`. All small groups give the same answers."""
        by_remainder = cells[0, _BY_REMAINDER]
        others = by_remainder.sum(axis=0) - by_remainder[_PAIRS[0]] - by_remainder[_PAIRS[1]]
        size = cells[:, _N] + cells[:, _MISSING]

        def is_small(count: Words) -> _Question:
            padded = np.vstack([count, padding_words(count, size)])
            return _Question(padded, True, range(k, least_open_count(k)))

        questions = [
            _Question(others, True, [0]),
            is_small(cells[:, _MISSING]),
            is_small(cells[:, _N]),
            _Question(cells[:, _VARIED], False, [0]),
        ]
        return _probe(k, questions)

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask whether a group has a rare value or far ones, is tiny, empty, unopposed and short.

        Where the first verdict leaves no need for an answer, a zero is tested in its place, so that
        the keepers learn nothing from it.
        """
        known = _FirstVerdict.of(first)
        is_rounded_anyway = known.lacks_a_few | self.rounds_all
        rarity_decides = known.has_few | (known.may_be_short & ~is_rounded_anyway)
        buckets = cells[0, _BY_BUCKET] * (known.may_pass & rarity_decides)
        # Among few values, far ones are rare ones.
        ladders = cells[0, _LADDERS] * ~known.has_few
        too_thin = [far + cover * UNIT_OF_COVER for far, cover in _THINLY_COVERED if far < k]
        size = (cells[:, _N] + cells[:, _MISSING]) * (known.may_pass & known.lacks_a_few)
        # It takes k + 2 numbers for k to differ from the two commonest.
        tiny_sizes = range(1, k + 2 + least_open_count(k) - 1)
        n = cells[:, _N] * (known.may_pass & self.rounds_all)
        may_be_rounded = is_rounded_anyway | known.may_be_short
        objections = cells[:, _OBJECTS] * (known.may_pass & may_be_rounded)
        in_classes = _LEFT_EMPTY @ (cells[0, _BY_REMAINDER] * known.may_be_short)
        questions = [
            _Question(buckets, True, range(k, least_open_count(k))),
            _Question(ladders, True, too_thin),
            _Question(size, False, tiny_sizes),
            _Question(n, False, [0]),
            _Question(objections, False, [0]),
            _Question(in_classes, False, [0]),
        ]
        return _probe(k, questions)

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Open n unless it is hidden, and the sums unless they are withheld or to be rounded."""
        known = _FirstVerdict.of(first)
        has_rare, has_far, is_tiny, is_empty, none_objects, is_short = second.reshape(6, -1)
        passes = known.may_pass & ~(known.has_few & has_rare) & ~has_far & ~is_tiny
        is_solvable = has_rare & is_short
        needs_rounding = passes & (known.lacks_a_few | is_solvable | (self.rounds_all & ~is_empty))
        lacks_approval = needs_rounding & ~none_objects
        is_withheld = ~passes | lacks_approval
        has_hidden_n = ~lacks_approval & (known.lacks_a_few | (~passes & known.has_small_n))

        n = cells[0, _N] * ~(lacks_approval | has_hidden_n)
        sums = cells[0, _N + 1 :] * ~(is_withheld | needs_rounding)
        is_coarse = is_short & known.may_be_short & needs_rounding & ~is_withheld
        flags = np.concatenate([is_withheld, needs_rounding, has_hidden_n, is_coarse])
        return flags, np.append(n, sums)

    def flags_in(self, opened: SuppressedBlock) -> MeanFlags:
        """Read the opened flags. A rule around this one withholds a group by setting them all."""
        is_withheld, needs_rounding, has_hidden_n, is_short = opened.withheld.reshape(4, -1)
        return MeanFlags(
            is_withheld=is_withheld,
            is_rounded=needs_rounding & ~is_withheld,
            has_hidden_n=has_hidden_n & ~is_withheld,
            lacks_approval=is_withheld & needs_rounding & ~has_hidden_n,
            has_only_n=is_withheld & ~needs_rounding & ~has_hidden_n,
            is_short=is_short & ~is_withheld,
        )

    def suppressed(self, flags: Counts, values: Counts) -> SuppressedBlock:
        """Give the opened flags and values their single layer."""
        is_withheld, _, has_hidden_n, is_short = flags.reshape(4, -1) > 0
        hides_more = (is_withheld | has_hidden_n | is_short).any()
        return SuppressedBlock(
            withheld=flags[None] > 0,
            cells_checked=np.ones(1, bool),
            values=values[None],
            is_only_rounded=self.rounds_all and not hides_more,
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
