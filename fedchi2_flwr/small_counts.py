"""What `min_cell` promises, and each known way in which a small count can still show.

The approval screen, a site's policy file and a result all take their words from here, so that
none of them can promise more than the others.
"""

from typing import NamedTuple

from fedchi2_flwr.screen_sentences import Sentence, Statement
from fedchi2_flwr.text import joined


class Leak(NamedTuple):
    """One way round the check for small counts, as a phrase and as a full explanation.

    `kinds` are the sentences that stand for it on the approval screen, so none can be left off.
    """

    phrase: str
    explanation: str
    kinds: tuple[Sentence, ...]

    def on_screen(self) -> list[Statement]:
        """Return its sentences, of which the first has the explanation as its detail."""
        first, *others = (kind() for kind in self.kinds)
        return [first.explained(self.explanation), *others]


DATA_CHECKS = Leak(
    "the checks on the data",
    "The checks on the data never describe a subgroup of a few people, but can show that someone "
    "has a rare value. A run that stops can show that even of a subgroup of one.",
    (Sentence.DATA_CHECKS,),
)
MEANS = Leak(
    "means and SDs",
    "A mean and SD can show one person's extreme value, or at times how many have a rare one. A "
    "formula can add a rare condition to a column, and the difference of their two means then "
    "shows its count.",
    (Sentence.MEANS,),
)
SUBTRACTION = Leak(
    "comparing tables, studies or runs",
    "Answers can be subtracted: the tables of two related columns, two analyses of nearly the "
    "same records, or two runs between which data were renewed. The difference can be one "
    "person's whole record, or one site's own table.",
    (Sentence.SUBTRACTION,),
)
COLLUSION = Leak(
    "sites that help the analyst or each other",
    "A site that helps the analyst, or at which the analyst works, can subtract its own counts, or "
    "add made-up records so that the other sites' small counts pass the check. Two keepers "
    "together can see every pooled count.",
    (Sentence.INSIDER, Sentence.MADE_UP_RECORDS),
)
LEAKS = DATA_CHECKS, MEANS, SUBTRACTION, COLLUSION

# The verdicts by which the keepers decide which cells of a Table 1 to hide.
KEEPERS_ON_CELLS = (
    "In a Table 1, the keepers learn which counts are small or zero. In a group with very few "
    "values, that can tell them the counts."
)

# The verdict by which the keepers decide whether to open the number of all records.
KEEPERS_ON_TOTALS = (
    "The keepers learn whether some table left out only a few records. The last keeper learns how "
    "many tables did, which can tell it such a count."
)

# The verdicts by which the keepers decide whether to withhold a mean.
KEEPERS_ON_MEANS = (
    "Of each group's numbers, the keepers learn whether they have few different values, whether "
    "one of those is then rare, whether they are many at some site or in all, whether a few lie "
    "far out, and whether only a few are present or missing. The last keeper also learns roughly "
    "how clear each case is. Where they round a mean, they learn the rounded mean and SD too."
)


def promise(min_cell: int) -> str:
    """Say what the check for small counts does. Never show this without the leaks."""
    return promise_on_screen(min_cell).text


def promise_on_screen(min_cell: int) -> Statement:
    """Return the `promise` as the approval screen has it."""
    if min_cell == 2:
        return Sentence.CELLS_OF_ONE()
    return Sentence.SMALL_CELLS(largest=min_cell - 1)


def promise_in_brief(min_cell: int) -> str:
    """Say what the check does, and name every leak in one further sentence."""
    phrases = joined(leak.phrase for leak in LEAKS)
    return f"{promise(min_cell)} Such a count can still show through {phrases}."
