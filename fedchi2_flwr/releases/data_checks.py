"""The checks on the data, which ride on the first round that counts records.

They carry the data issues that the sites noticed, the number of records, how the sites code their
categories, and whether their numbers are on one scale. A site whose policy withholds a check still
takes part in the study.

Under `min_cell` there are two further rules, since nothing here passes the keepers' check. The
number of records is sealed instead (`sealed_total`). And nothing else describes a small subgroup,
which may be one person (`site.whole_file`).

Layout
------
If the question has `checks`, this block ends the open part of that round's upload. Its words have
64 bits, and are summed modulo 2^64. A flag is 0, or a uniform word if it is raised: see `slots`.

The question has C columns: its variables, and then those that only conditions and formulas name
(`Question.names`). Its conditions name H values that are no declared level
(`Question.named_values`). With F = 8 + 13 C + H:

==============  =======================================================================
Word            Content
==============  =======================================================================
0 to 7          Flag: the file has the data issue with that number in `slots.SLOTS`
8 + 13 c + s    Flag: column c has the data issue whose slot for each column is s
8 + 13 C + h    Flag: some record has named value h
F               Flag: the number of records is withheld
F + 1           The number of records in the subgroup, with those that lack a value;
                0 unless `checks.records` is set, and 0 under `min_cell`
F + 2           Flag: the coding is withheld
from F + 3      The coding of each variable in `checks.coded`, in that order
then            Flag: the scales are withheld. It is absent if no scale is checked.
then            128 flags for each column in `scale_check.columns`, in that order
==============  =======================================================================

The coding of a variable with L levels is 4 L words of spellings and then, if its groups are
checked, L² words of groups. `coding_check` defines both. To find whose groups are checked, sort the
coded variables by L, with ties in their own order, and take them while the sum of L² is at most
65,536.

For example, two coded variables of 3 and 2 levels, without conditions, have F = 34. The block has
34 + 3 + (12 + 9) + (8 + 4) = 70 words.

Withholding
-----------
A site overwrites what its policy does not allow (`AllowedChecks`). One site's uniform words make
the sum uniform, so they withhold that check for all sites. A flag that is set to 0 withholds only
the site's own.

==================  ==============================  ===================================
Withheld            Made uniform                    Set to 0
==================  ==============================  ===================================
The records         Words F and F + 1               NO_RECORDS
The coding          Word F + 2, and the coding
The scales          Their flag, and all after it
Rare data issues                                    ODD_ROW, and every column's issues
The named values    Their H flags                   LACKS_VALUES, for every column
==================  ==============================  ===================================

A site that supplies ready counts has no records to check. It starts from zeros, and withholds the
records, the coding, the scales and the named values.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases import coding_check, scale_check
from fedchi2_flwr.releases.slots import COLUMN_ISSUES, FILE_ISSUES
from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.study.data_issues import DataReport, IssueKind
from fedchi2_flwr.study.question import Checks, Question
from fedchi2_flwr.text import listing

MOST_GROUP_WORDS = 2**16
# One or two records can be enough to raise these, so each can show that such a record exists.
_RARE_ISSUES = frozenset({IssueKind.ODD_ROW, *COLUMN_ISSUES})

_ISSUES = Template("signs", "whether some site's file shows signs of a misreading")
_HELD = Template("values-held", "whether any record has each value that the subgroup names")
_COMPARED = Template(
    "compared-values-held", "whether any record has each value that a formula compares with"
)
_OUTSIDE = Template(
    "any-outside", "whether any record is outside the range of {columns}, or most of some site's"
)
_UNDEFINED = Template("any-undefined", "whether the formula of {columns} fails for any record")
_RECORDS = Template("records-in-all", "the number of records, with those left out")
_CODING = Template(
    "coding",
    "whether the sites fall into groups that share no level of {columns}, and how a code is "
    "spelt or that it has several spellings",
)
_SCALES = Template(
    "scales",
    "roughly which magnitudes of {columns} are ordinary in every site's whole file, or that none "
    "is",
)


class AllowedChecks(NamedTuple):
    """Which checks a site's policy lets it answer."""

    records: bool
    coding: bool
    rare_issues: bool = True  # the data issues that one or two records can raise
    values_held: bool = True  # whether a record has each value that a condition names
    scale: bool = False  # whether the sites' numbers are on one scale


_ALL_CHECKS = AllowedChecks(records=True, coding=True, scale=True)


class IssueFlag(NamedTuple):
    """What one flag stands for: a kind of data issue, and its column's place in the question."""

    kind: IssueKind
    column: int | None  # an index into `Question.names`, or None for the whole file


class Coding(NamedTuple):
    """How the sites code one variable. Levels are given by position."""

    groups: list[list[int]] | None  # None for a variable with too many levels
    spelt_in_several_ways: list[int]


@dataclass(frozen=True)
class CheckResults:
    """What the checks opened. None stands for what was withheld, or not asked."""

    issues: list[IssueFlag]
    records: int | None
    coding: dict[int, Coding] | None  # by the variable's position
    clients: int
    # For each value that a condition names, whether some site has it.
    held: list[bool]
    # The columns in which the sites' numbers are not on one scale.
    scaled_apart: list[str] | None
    # Whether `records` is withheld because some table left out a small number of them.
    few_left_out: bool = False


def reveals(
    question: Question, most_columns: int | None = 6, allowed: AllowedChecks = _ALL_CHECKS
) -> list[Notice]:
    """Say what the server learns from the `allowed` checks, naming up to `most_columns` columns."""
    checks = question.checks
    if checks is None:
        return []
    facts = [_ISSUES()]
    if allowed.rare_issues:
        facts += _about_single_records(question, most_columns)
    if allowed.values_held:
        conditions = (condition for condition, _ in question.named_values)
        facts += dict.fromkeys(
            _HELD() if condition in question.conditions else _COMPARED() for condition in conditions
        )
    if checks.records and allowed.records:
        facts.append(_RECORDS())
    if checks.coded and allowed.coding:
        names = [question.variables[place].name for place in checks.coded]
        facts.append(_CODING(columns=listing(names, most_columns)))
    scaled = scale_check.columns(question)
    if scaled and allowed.scale:
        facts.append(_SCALES(columns=listing(scaled, most_columns)))
    return facts


def _about_single_records(question: Question, most_columns: int | None) -> list[Notice]:
    """Name the flags that answer a question of the analyst's own choosing about any one record."""
    ranged = [variable for variable in question.definitions if variable.outside != "stop"]
    computed = [
        variable
        for variable in question.definitions
        if variable.formula is not None and variable.second_use_of is None
    ]
    facts = []
    for fact, variables in (_OUTSIDE, ranged), (_UNDEFINED, computed):
        if names := dict.fromkeys(variable.name for variable in variables):
            facts.append(fact(columns=listing(names, most_columns)))
    return facts


class _BlockParts(NamedTuple):
    """Views of a block's parts. Writing to one writes to the block."""

    issues: Words
    held: Words
    records: Words  # the flag that withholds the number, and the number
    coding_withheld: Words  # one flag
    coding: Words
    scales_withheld: Words  # one flag, or none if no column's scale is checked
    scales: Words


class DataChecks:
    """The block of checks for one question: what a site puts in it, and how to read its sum.

    `size` is its length in words.
    """

    def __init__(self, question: Question, checks: Checks) -> None:
        self.checks = checks
        self._question = question
        self._issue_flags = [IssueFlag(kind, None) for kind in FILE_ISSUES]
        for column in range(len(question.names)):
            self._issue_flags += [IssueFlag(kind, column) for kind in COLUMN_ISSUES]
        self._level_counts = {place: question.variables[place].size for place in checks.coded}
        self._grouped = _with_groups_checked(self._level_counts)
        coding_words = sum(map(self._coding_words, checks.coded))
        self._scaled = scale_check.columns(question)
        # In the order of `_BlockParts`.
        self._lengths = [
            len(self._issue_flags),
            len(question.named_values),
            2,
            1,
            coding_words,
            1 if self._scaled else 0,
            scale_check.BANDS * len(self._scaled),
        ]
        self.size = sum(self._lengths)

    def contribute(self, report: DataReport | None) -> Words:
        """Return a site's block, before its policy withholds anything.

        `report` is None at a site that supplies ready counts.
        """
        words = np.zeros(self.size, np.uint64)
        if report is None:
            nothing = AllowedChecks(records=False, coding=False, values_held=False, scale=False)
            self.withhold(words, nothing)
            return words
        parts = self._parts(words)
        parts.issues[:] = _flag_words(self._raised_issues(report))
        parts.held[:] = _flag_words(list(report.held))
        if self.checks.records:
            parts.records[1] = report.records
        for place, (spellings, groups) in self._by_variable(parts.coding).items():
            own = report.spellings[place]
            levels = self._level_counts[place]
            spellings[:] = coding_check.spellings(own, levels).ravel()
            if groups is not None:
                groups[:] = coding_check.connections(own, levels)
        for name, bands in self._by_scaled_column(parts.scales).items():
            bands[:] = _flag_words(scale_check.bands_out_of_reach(report.bulks.get(name)))
        return words

    def withhold(self, words: Words, allowed: AllowedChecks) -> None:
        """Overwrite, in place, the parts of a site's block that its policy does not allow."""
        parts = self._parts(words)
        unreported: set[IssueKind] = set()
        if not allowed.records:
            _randomise(parts.records)
            unreported.add(IssueKind.NO_RECORDS)
        if not allowed.coding:
            _randomise(parts.coding_withheld)
            _randomise(parts.coding)
        if not allowed.scale:
            _randomise(parts.scales_withheld)
            _randomise(parts.scales)
        if not allowed.rare_issues:
            unreported |= _RARE_ISSUES
        if not allowed.values_held:
            _randomise(parts.held)
            unreported.add(IssueKind.LACKS_VALUES)
        parts.issues[[flag.kind in unreported for flag in self._issue_flags]] = 0

    def opened(self, total: Words, clients: int) -> CheckResults:
        """Read the sum of the blocks of `clients` sites."""
        parts = self._parts(total)
        records_withheld, records = parts.records
        return CheckResults(
            issues=[self._issue_flags[place] for place in np.flatnonzero(parts.issues)],
            records=int(records) if self.checks.records and not records_withheld else None,
            coding=None if parts.coding_withheld[0] else self._read_coding(parts.coding),
            clients=clients,
            held=(parts.held != 0).tolist(),
            scaled_apart=None if parts.scales_withheld.any() else self._read_scales(parts.scales),
        )

    def _parts(self, words: Words) -> _BlockParts:
        return _BlockParts(*np.split(words, np.cumsum(self._lengths[:-1])))

    def _raised_issues(self, report: DataReport) -> list[bool]:
        noticed = {(issue.kind, issue.column) for issue in report.issues}
        is_raised = []
        for kind, column in self._issue_flags:
            name = None if column is None else self._question.names[column]
            is_raised.append((kind, name) in noticed)
        return is_raised

    def _read_coding(self, words: Words) -> dict[int, Coding]:
        return {
            place: Coding(
                None if groups is None else coding_check.groups(groups),
                coding_check.spelt_in_several_ways(spellings),
            )
            for place, (spellings, groups) in self._by_variable(words).items()
        }

    def _read_scales(self, words: Words) -> list[str]:
        totals = self._by_scaled_column(words)
        return [name for name, total in totals.items() if scale_check.are_apart(total)]

    def _by_scaled_column(self, scales: Words) -> dict[str, Words]:
        """Return a view of each column's flags for the check of scale."""
        return dict(zip(self._scaled, scales.reshape(-1, scale_check.BANDS), strict=True))

    def _by_variable(self, coding: Words) -> dict[int, tuple[Words, Words | None]]:
        """Return views of each coded variable's spellings and, if it has one, matrix of groups."""
        views = {}
        start = 0
        for place, levels in self._level_counts.items():
            middle = start + coding_check.SPELLING_WORDS * levels
            end = start + self._coding_words(place)
            groups = coding[middle:end].reshape(levels, levels) if place in self._grouped else None
            views[place] = (coding[start:middle], groups)
            start = end
        return views

    def _coding_words(self, place: int) -> int:
        levels = self._level_counts[place]
        words = coding_check.SPELLING_WORDS * levels
        if place in self._grouped:
            words += levels**2
        return words


def _with_groups_checked(level_counts: Mapping[int, int]) -> set[int]:
    """Choose the variables whose groups are checked. Each costs L² words, so small ones lead."""
    chosen = set()
    words = 0
    for place in sorted(level_counts, key=level_counts.__getitem__):
        words += level_counts[place] ** 2
        if words > MOST_GROUP_WORDS:
            break
        chosen.add(place)
    return chosen


def _flag_words(is_raised: list[bool] | Bits) -> Words:
    words = coding_check.random_words(len(is_raised))
    words[np.logical_not(is_raised)] = 0
    return words


def _randomise(words: Words) -> None:
    words[:] = coding_check.random_words(len(words))
