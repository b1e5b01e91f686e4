"""The numbered slot of every flag that a site can raise in an upload.

A flag is one 64-bit word. A site adds 0 to leave it down, and a uniformly random word to raise it.
The sum is then 0 if no site raised the flag, and uniform otherwise, so it shows neither which
sites did nor how many. A raised flag sums to 0, and is missed, with probability 2^-64.

Slots are numbered from 0 in each of three series:

- faults, which `fault_flags` puts at the start of every sum;
- data issues of a whole file, with which the block of `data_checks` begins;
- data issues of a column, which follow those, once for each column.

The numbers are part of the protocol. To add, move or remove one is to change its version.
"""

from typing import NamedTuple, TypeVar

from fedchi2_flwr.errors import Fault
from fedchi2_flwr.study.data_issues import IssueKind

Flagged = TypeVar("Flagged", Fault, IssueKind)


class Slot(NamedTuple):
    """A flag's number in its series, and whether an upload has it once or once for each column."""

    number: int
    per_column: bool


SLOTS: dict[Fault | IssueKind, Slot] = {
    Fault.UNREADABLE: Slot(0, per_column=False),
    Fault.NO_COLUMN: Slot(1, per_column=False),
    Fault.UNDECLARED: Slot(2, per_column=False),
    Fault.UNRELEASABLE: Slot(3, per_column=False),
    Fault.SECOND_HEADER: Slot(4, per_column=False),
    Fault.UNNAMED_COUNTS: Slot(5, per_column=False),
    Fault.SURVEY_WEIGHTS: Slot(6, per_column=False),
    Fault.TOTALS: Slot(7, per_column=False),
    Fault.MISSING_CODE: Slot(8, per_column=False),
    Fault.TWO_SPELLINGS: Slot(9, per_column=False),
    Fault.COUNTS: Slot(10, per_column=False),
    Fault.UNEQUAL_TOTALS: Slot(11, per_column=False),
    Fault.BOUND: Slot(12, per_column=False),
    Fault.STALE: Slot(13, per_column=False),
    Fault.OUT_OF_RANGE: Slot(14, per_column=False),
    Fault.NOT_A_DATE: Slot(15, per_column=False),
    Fault.NOT_COUNTS: Slot(16, per_column=False),
    # Data issues of a whole file.
    IssueKind.WEIGHTED: Slot(0, per_column=False),
    IssueKind.HEADER_SKIPPED: Slot(1, per_column=False),
    IssueKind.NO_RECORDS: Slot(2, per_column=False),
    IssueKind.HIDDEN_ROWS: Slot(3, per_column=False),
    IssueKind.REPEATED_IDS: Slot(4, per_column=False),
    IssueKind.MAYBE_TOTALS: Slot(5, per_column=False),
    IssueKind.MAYBE_COUNTS: Slot(6, per_column=False),
    IssueKind.ODD_ROW: Slot(7, per_column=False),
    # Data issues of a column.
    IssueKind.MERGED_SPELLINGS: Slot(0, per_column=True),
    IssueKind.MERGED_CELLS: Slot(1, per_column=True),
    IssueKind.ERROR_CELLS: Slot(2, per_column=True),
    IssueKind.MAYBE_MISSING: Slot(3, per_column=True),
    IssueKind.LACKS_VALUES: Slot(4, per_column=True),
    IssueKind.MARK_IS_CODE: Slot(5, per_column=True),
    IssueKind.IMPLAUSIBLE: Slot(6, per_column=True),
    IssueKind.ALL_ZERO: Slot(7, per_column=True),
    IssueKind.LOOKS_MISSING: Slot(8, per_column=True),
    IssueKind.UNDEFINED: Slot(9, per_column=True),
    IssueKind.OUTSIDE_RANGE: Slot(10, per_column=True),
    IssueKind.PERCENT_CELLS: Slot(11, per_column=True),
    IssueKind.MOSTLY_OUTSIDE: Slot(12, per_column=True),
}


def _series(family: type[Flagged], per_column: bool) -> tuple[Flagged, ...]:
    """Return a series in the order of its slots. A gap or a repeat fails on import."""
    members = [member for member in family if SLOTS[member].per_column == per_column]
    by_number = {SLOTS[member].number: member for member in members}
    return tuple(by_number[number] for number in range(len(members)))


FAULTS = _series(Fault, per_column=False)
FILE_ISSUES = _series(IssueKind, per_column=False)
COLUMN_ISSUES = _series(IssueKind, per_column=True)
