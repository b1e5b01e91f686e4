"""What `min_cell` promises, and each known way in which a small count can still show.

The approval screen, a site's policy file and a result all take their words from here, so that
none of them can promise more than the others.
"""

from typing import NamedTuple

from fedchi2_flwr.text import joined


class Leak(NamedTuple):
    """One way round the check for small counts, as a phrase and as a full explanation."""

    phrase: str
    explanation: str


DATA_CHECKS = Leak(
    "the checks on the data",
    "The checks on the data never describe a subgroup of a few people, but can show that someone "
    "has a rare value. A run that stops can show that even of a subgroup of one.",
)
MEANS = Leak(
    "means and SDs",
    "A mean and SD can hint at one person's extreme value. A formula can add a rare condition to a "
    "column, and the difference of their two means then shows its count.",
)
SUBTRACTION = Leak(
    "comparing tables, studies or runs",
    "Answers can be subtracted: the tables of two related columns, two analyses of nearly the "
    "same records, or two runs between which data were renewed. The difference can be one "
    "person's whole record, or one site's own table.",
)
COLLUSION = Leak(
    "sites that help the analyst or each other",
    "A site that helps the analyst, or at which the analyst works, can subtract its own counts, or "
    "add made-up records so that the other sites' small counts pass the check. Two keepers "
    "together can see every pooled count.",
)
LEAKS = DATA_CHECKS, MEANS, SUBTRACTION, COLLUSION

# Each analysis opens its own number of records, so no check can hide the difference of two.
RECORDS_LEFT_OUT = (
    "A Table 1's number of records, less a model's or a test's, shows how many are incomplete, "
    "even one."
)

# Without `min_cell`, nothing guards a mean.
UNGUARDED_MEANS = (
    "A mean and SD can show one person's extreme value, or how many records have each value."
)

# This holds only for a program, whose answer the keepers calculate under seal.
CALCULATED_ANSWERS = Leak(
    "answers that are calculated under seal",
    "An answer that is calculated under seal is an equation in the counts behind it. Together with "
    "others, or where the counts are few, it can give them away, small ones too.",
)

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
    "Of each group's numbers, the keepers learn whether nearly all are one of two, whether some "
    "site then has a rare one, and whether a few lie far out. The last keeper also learns roughly "
    "how clear each case is. Where a few values are missing, or the study makes the numbers up, "
    "they learn the rounded mean and SD too."
)


def promise(min_cell: int) -> str:
    """Say what the check for small counts does. Never show this without the leaks."""
    if min_cell == 2:
        return (
            "Each pooled table is checked on its own, and its cells and totals of 1 are withheld. "
            "That hides little, since a count that is known to be withheld for its size is 1."
        )
    return (
        f"Each pooled table is checked on its own, and its cells and totals from 1 to "
        f"{min_cell - 1} are withheld."
    )


def promise_in_brief(min_cell: int) -> str:
    """Say what the check does, and name every leak in one further sentence."""
    phrases = joined(leak.phrase for leak in LEAKS)
    return f"{promise(min_cell)} Such a count can still show through {phrases}."
