"""Data issues: what a site can notice about its records without refusing them.

The site's own log gets the details. The analyst hears, through the masked sum, only that some site
has an issue of some kind, and in which of the study's columns. Each kind has a numbered flag in
that sum: see `releases.slots`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from fedchi2_flwr.notices import SOME_SITE, Notice, Template


class IssueKind(Enum):
    """A kind of data issue, with the words that tell a user of it."""

    WEIGHTED = Template(
        "weighted",
        "{where}, each row counts as as many records as its weight. That is right for a file of "
        "counts, and wrong for survey weights.",
        informs=True,
    )
    HEADER_SKIPPED = Template(
        "header-skipped", "{where}, further header rows were skipped.", informs=True
    )
    NO_RECORDS = Template(
        "empty-site", "{where}, there are no records to count. Such a site hides nobody else's."
    )
    HIDDEN_ROWS = Template(
        "hidden-rows",
        "{where}, the sheet has hidden or filtered rows, and they were counted.",
        advice="The site can choose with --hidden-rows count or --hidden-rows skip.",
        relayed_advice='The site\'s operator can set hidden-rows = "count" or "skip".',
    )
    REPEATED_IDS = Template(
        "repeated-ids",
        "{where}, several rows seem to belong to one person{labels:aside}. The test takes rows to "
        "be independent, so its p-value would be too small.",
        advice="Export one row for each person or, if the rows are independent, pass --confirm "
        "repeated-ids.",
        relayed_advice="The site's operator can export one row for each person or, if the rows are "
        "independent, add repeated-ids to `confirm`.",
    )
    MAYBE_TOTALS = Template(
        "maybe-totals",
        "{where}, some rows of counts are close to the sum of others{labels:aside}.",
        advice="If they are totals, name their label with --totals; if not, pass --confirm totals.",
        relayed_advice="If they are totals, the site's operator can list their label under "
        "`totals`; if not, add totals to `confirm`.",
    )
    MAYBE_COUNTS = Template(
        "maybe-counts",
        "{where}, the rows are spread so evenly over the table that they may be its cells, with "
        "their counts in another column{labels:aside}.",
        advice="If so, name it with --weight; if not, pass --weight ''.",
        relayed_advice="If so, the site's operator can name it as `weight`; if not, set "
        'weight = "".',
    )
    ODD_ROW = Template(
        "odd-row",
        "{where}, one row{labels:aside} is unlike all others in every column, as a footer is.",
        advice="To leave it out, name its label with --totals; if it is a record, pass --confirm "
        "totals.",
        relayed_advice="To leave it out, the site's operator can list its label under `totals`; if "
        "it is a record, add totals to `confirm`.",
    )
    MERGED_SPELLINGS = Template(
        "merged-spellings",
        "In {column!r}, {labels:list|values that differ only in case or in trailing zeros} count "
        "as one level{levels:aside}. If they differ, set verbatim = true for the column in a "
        "study file.",
    )
    MERGED_CELLS = Template(
        "merged-cells",
        "{where}, {column!r} is filled only in the first row of each group, as when merged cells "
        "are saved. The other rows were left out as missing.",
        advice="To count them, pass --fill-down {column!r}; if they are missing, pass --confirm "
        "blanks.",
        relayed_advice="To count them, the site's operator can list the column under `fill-down`; "
        "if they are missing, add blanks to `confirm`.",
    )
    ERROR_CELLS = Template(
        "error-cells",
        "{where}, {column!r} has cells with a spreadsheet's error, such as #N/A or #REF!. They "
        "were left out as missing.",
        advice="Mend their formulas, or pass --confirm blanks.",
        relayed_advice="The site's operator can mend their formulas, or add blanks to `confirm`.",
    )
    MAYBE_MISSING = Template(
        "maybe-missing",
        "{where}, {column!r} has a value{labels:aside} that may be a code for a missing value, "
        "since it stands apart or has a label in words. It was counted. If it is such a code, list "
        "it under the column's `missing` in a study file;",
        advice="if not, pass --confirm missing-codes:{column!r}.",
        relayed_advice="if not, the site's operator can add missing-codes:{column} to `confirm`. "
        "The site's log has the number.",
    )
    LACKS_VALUES = Template(
        "lacks-values",
        "{where}, no record has any of the values that the subgroup or a formula names for "
        "{column!r}. If the site spells them in another way, the result is wrong; add aliases.",
    )
    MARK_IS_CODE = Template(
        "mark-is-code",
        "{where}, a mark for missing values{labels:aside} left out records in several columns, "
        "but looks like an ordinary value of {column!r}. Give each column its own `missing` in a "
        "study file.",
    )
    IMPLAUSIBLE = Template(
        "implausible",
        "{where}, {column!r} has numbers{labels:aside} far from all its others, and they were "
        "taken as they are. If some records use another unit, convert them with a `formula`. If "
        "they are codes or slips, list them under the column's `missing`, or give them aliases. "
        "A `range` in a study file says which numbers the column can have, and ends this warning.",
        advice="If 1.250 stands for 1250, pass --file FILE:decimal=, for that file.",
        relayed_advice="If 1.250 stands for 1250 there, the site's operator can set "
        'decimal = ",".',
    )
    ALL_ZERO = Template(
        "all-zero",
        "{where}, every number in {column!r} is 0, and was taken as such. If 0 stands for a "
        "missing value, list it under the column's `missing` in a study file;",
        advice="if not, pass --confirm missing-codes:{column!r}.",
        relayed_advice="if not, the site's operator can add missing-codes:{column} to `confirm`.",
    )
    LOOKS_MISSING = Template(
        "mark-counted",
        "{where}, {column!r} has a value{labels:aside} that looks like a mark for a missing "
        "value, and it was read as an ordinary one. If it is a mark, name it with --missing; if "
        "not, declare the column's levels in a study file.",
        advice="For a date that is right, pass --confirm missing-codes:{column!r}.",
        relayed_advice="For a date that is right, the site's operator can add "
        "missing-codes:{column} to `confirm`.",
    )
    UNDEFINED = Template(
        "undefined",
        "{where}, the formula of {column!r} has no value for some records, as after a division by "
        "zero. They count as missing.",
    )
    OUTSIDE_RANGE = Template(
        "outside-range",
        "{where}, {column!r} has numbers outside its range. They were clipped or counted as "
        "missing, as its `outside` says.",
        informs=True,
    )
    MOSTLY_OUTSIDE = Template(
        "mostly-outside",
        "{where}, most numbers of {column!r} are outside its range, and so were clipped or left "
        "out. If they are in another unit, give the column a `factor` in that site's mapping.",
    )
    PERCENT_CELLS = Template(
        "percent-cells",
        "{where}, {column!r} has cells that the sheet shows as percentages. A cell that shows 55% "
        "holds 0.55, and was read so. In the site's mapping, give the column factor = 100 to read "
        "55, or factor = 1 to keep 0.55. Among local files, write that under "
        '[sites."FILE".COLUMN].',
    )

    @property
    def code(self) -> str:
        """The code of this kind's notices."""
        return self.value.code

    def notice(
        self,
        column: str | None,
        where: str = SOME_SITE,
        labels: Sequence[str] = (),
        levels: Sequence[str] = (),
    ) -> Notice:
        """Return a warning or note of this kind.

        Only the site knows `where` it is and the `labels` behind it. `levels` are those that the
        coding check names.
        """
        return self.value(where=where, column=column, labels=labels, levels=levels)


@dataclass(frozen=True)
class DataIssue:
    """One data issue in a site's file.

    `labels` are the values or columns behind it. They stay at the site.
    """

    kind: IssueKind
    column: str | None = None
    labels: tuple[str, ...] = field(default=(), repr=False)

    def in_full(self, origin: str) -> Notice:
        """Return the notice for whoever holds the file, which names it and quotes its labels."""
        return self.kind.notice(self.column, f"In {origin}", self.labels)


class Bulk(NamedTuple):
    """Where most of a column's numbers lie at one site: their quartiles, and how many there are."""

    lower: float
    upper: float
    records: int


class BulkOfTimes(Bulk):
    """The bulk of a column of times to an event, whose scale goes by the upper quartile alone."""

    __slots__ = ()


class RankedColumns(NamedTuple):
    """The canonical `names` of the columns that a plan puts in order, and never sums.

    They may be skewed, so the checks on numbers expect low ones. `times` are those among them that
    hold times to an event.
    """

    names: frozenset[str] = frozenset()
    times: frozenset[str] = frozenset()


NONE_RANKED = RankedColumns()


@dataclass(frozen=True, eq=False)
class DataReport:
    """What a site knows of its records besides their tables."""

    origin: str  # the file's name, for the site's own log
    records: int = field(repr=False)
    issues: Sequence[DataIssue]
    # For each variable that was asked about: its levels at this site, each with its spellings.
    spellings: dict[int, dict[int, set[str]]] = field(repr=False)
    # For each value that a condition names, whether some record has it.
    held: Sequence[bool] = field(default=(), repr=False)
    # The bulk of each column that is used as numbers, by its name in `Question.names`. A column
    # whose quartiles say too little is left out.
    bulks: dict[str, Bulk] = field(default_factory=dict, repr=False)
