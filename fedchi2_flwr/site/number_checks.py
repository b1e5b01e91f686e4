"""The checks on a variable read as numbers: codes, a thousands point, far numbers and all zeros.

What stands apart is judged on the whole file, as it is written. So no subgroup, mark or alias can
make an ordinary number stand apart, and thereby show that some record has it. The study's
definition can only settle a suspicion that the file raises by itself:

================================  ================================================================
The definition has                Settled
================================  ================================================================
A missing mark or an alias        The number that it names
A `range`                         Far numbers: it vouches for those inside, and deals with the rest
                                  Codes such as 999, or all zeros: only if it shuts them out
================================  ================================================================

A thousands point is a matter of the file, so only its decimal mark settles that.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.reading.mending import decimal_option
from fedchi2_flwr.site import implausible, missing_codes
from fedchi2_flwr.site.distribution import Distribution, spelt
from fedchi2_flwr.site.labelled_codes import issues_of_labelled_codes
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.data_issues import NONE_RANKED, Bulk, DataIssue, IssueKind, RankedColumns
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.lookalikes import TELLING_CODES
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import listing

# Fewer numbers may all be 0 by chance, and their quartiles say little.
_FEWEST_RECORDS = 20
# Where half of all people have a cost of 0, a small site can have three quarters by chance.
_NEARLY_ALL = 0.85
_FEWEST_ON_EACH_SIDE_OF_1000 = 3
_WITH_A_THOUSANDS_POINT = r"^\s*[1-9][0-9]{0,2}\.[0-9]{3}\b"


def issues_of_numbers(
    frame: TypedFrame, variable: Variable, ranked: RankedColumns = NONE_RANKED
) -> Iterator[DataIssue]:
    """Refuse what is surely a code that the study has not declared, and report what may mislead."""
    if _is_mostly_outside(frame, variable):
        yield DataIssue(IssueKind.MOSTLY_OUTSIDE, variable.name)
    if variable.formula is None:
        yield from issues_of_labelled_codes(frame, variable)
        yield from _ColumnOfNumbers(frame, variable, ranked).issues()
    # A second use adds nothing to the checks on its column.
    elif not (variable.range or variable.second_use_of):
        numbers = Distribution.of(frame.measured(variable).exact, frame.inspected_weights(variable))
        is_ranked = canonical(variable.name) in ranked.names
        for far, _ in implausible.outlying(numbers, is_ranked=is_ranked):
            yield _implausible(variable, far.numbers)


def sure_codes(frame: TypedFrame, column: Variable) -> list[str]:
    """Return the numbers of a real column that are surely codes, and that the study leaves in."""
    return _ColumnOfNumbers(frame, column, NONE_RANKED).sure_codes()


def bulk(frame: TypedFrame, column: Variable) -> Bulk | None:
    """Return a column's quartiles in the whole file, if they say enough about its scale."""
    # A column of nothing but zeros has a warning of its own.
    if not (frame.raw_numbers(column) != 0).any():
        return None
    # A range would let the analyst choose which records' quartiles are compared.
    numbers = frame.written_numbers(column).to_numpy()
    return bulk_of(Distribution.of(numbers, frame.records.weights))


def bulk_of(numbers: Distribution) -> Bulk | None:
    """Do as `bulk` does, given the column's numbers."""
    if numbers.records < _FEWEST_RECORDS:
        return None
    lower, upper = numbers.quantiles([0.25, 0.75]).tolist()
    if lower == upper == 0 and numbers.count(0) < _NEARLY_ALL * numbers.records:
        return None
    return Bulk(lower, upper, numbers.records)


class _ColumnOfNumbers:
    """A real column's numbers as the file has them, and which of those the study leaves open."""

    def __init__(self, frame: TypedFrame, variable: Variable, ranked: RankedColumns) -> None:
        self._frame = frame
        self._variable = variable
        self._column = frame.records.column(variable.name)
        self._rows = frame.raw_numbers(variable).to_numpy()
        self._written = Distribution.of(self._rows, frame.records.weights)
        self._is_ranked = canonical(variable.name) in ranked.names
        if self._is_ranked:
            is_time = canonical(variable.name) in ranked.times
            self._sure, likely = missing_codes.suspected_in_ranks(self._written, are_times=is_time)
        else:
            self._sure, likely = missing_codes.suspected_codes(self._written)
        self._suspected = sorted({*self._sure, *likely})

    def sure_codes(self) -> list[str]:
        return [spelt(code) for code in self._still_open(np.array(self._sure))]

    def issues(self) -> Iterator[DataIssue]:
        self._refuse_a_thousands_point()
        if not self._frame.records.confirms_codes(self._variable.name):
            yield from self._about_codes()
            if self._is_all_zero():
                yield DataIssue(IssueKind.ALL_ZERO, self._variable.name)
        if self._variable.range:
            return
        unsuspected = self._written.without(self._suspected)
        for far, near in implausible.outlying(unsuspected, is_ranked=self._is_ranked):
            far_numbers = self._still_open(far.numbers)
            # A mark that most records have leaves the true numbers looking like the far ones.
            if len(far_numbers) and len(self._still_open(near.numbers)):
                yield _implausible(self._variable, far_numbers)

    @property
    def _may_refuse(self) -> bool:
        """Under epsilon, a site's refusal would show that one record is there."""
        return not (self._frame.question.is_private and self._frame.records.at_site)

    def _refuse_a_thousands_point(self) -> None:
        """Refuse 1.065 and 1.250 beside 870 and 982, which as thousands would continue them."""
        records = self._frame.records
        column = self._column
        is_settled = records.decimal or column.notation.decimal or column.stored is not None
        if is_settled or not self._may_refuse:
            return
        numbers = self._written.without(self._suspected).numbers
        fractions = numbers[numbers != np.floor(numbers)]
        if len(fractions) < _FEWEST_ON_EACH_SIDE_OF_1000:
            return
        hundreds = numbers[numbers > max(fractions[-1], 100)]
        if len(hundreds) < _FEWEST_ON_EACH_SIDE_OF_1000:
            return
        if not hundreds[-1] < 1000 * fractions[0] < 2 * hundreds[-1] < 2000:
            return
        cells = column.text.gather(np.flatnonzero(np.isin(self._rows, fractions)))
        if cells.str.contains(_WITH_A_THOUSANDS_POINT).all():
            name = self._variable.name
            raise RecordsError(
                Fault.UNREADABLE,
                f"{records.origin}: in column {name!r}, {fractions[0]:.3f} beside "
                f"{spelt(hundreds[-1])} seems to stand for {1000 * fractions[0]:.0f}. If so, the "
                "decimal mark is a comma, and if not, a point. Name it with "
                f"{decimal_option(records.origin, records.at_site)}",
                name,
            )

    def _about_codes(self) -> Iterator[DataIssue]:
        records = self._frame.records
        name = self._variable.name
        sure = self.sure_codes()
        if sure and self._may_refuse and not self._variable.range:
            raise RecordsError(
                Fault.MISSING_CODE,
                f"{records.origin}: in column {name!r}, {listing(sure)} looks like a code "
                "for a missing value, and would be counted as a number. List it under the column's "
                "`missing` in a study file; if it is a number, pass --confirm "
                f"missing-codes:{name!r}",
                name,
            )
        codes = self._still_open(np.array(self._suspected))
        if self._variable.range:
            # A range of -20 to 70 says that -2 and 0 are plausible. One from 0 may be mere habit.
            low, high = self._variable.range
            amounts = codes * self._column.notation.factor
            codes = codes[np.isin(codes, TELLING_CODES) | (amounts <= low) | (amounts >= high)]
        if len(codes):
            yield DataIssue(IssueKind.MAYBE_MISSING, name, tuple(map(spelt, codes)))

    def _is_all_zero(self) -> bool:
        written = self._written
        if written.count(0) < _FEWEST_RECORDS:
            return False
        # Other numbers may be there only if they have the form of a code, and are declared.
        others = written.without([0]).numbers
        are_codes = (others < 0) | np.isin(others, TELLING_CODES)
        return bool(are_codes.all()) and self._open_numbers.tolist() == [0]

    def _still_open(self, numbers: Reals) -> Reals:
        """Keep the numbers that the study's definition does not settle."""
        return numbers[np.isin(numbers, self._open_numbers)] if len(numbers) else numbers

    @cached_property
    def _open_numbers(self) -> Reals:
        variable = self._variable
        defined = self._frame.written_numbers(variable).to_numpy()
        # The product is rounded, so a number that stays as it is may differ in its last digits.
        is_open = np.isclose(defined / self._column.notation.factor, self._rows, rtol=1e-9, atol=0)
        # A range of 0 to 20 mg/dL says nothing about a 999, which a factor can turn into 11.3.
        if variable.range and variable.outside != "clip":
            low, high = variable.range
            is_open &= (low <= defined) & (defined <= high)
        return Distribution.of(self._rows[is_open], self._frame.records.weights[is_open]).numbers


def _is_mostly_outside(frame: TypedFrame, variable: Variable) -> bool:
    """A range that clips or leaves out is meant for strays, and must not hide a site's unit."""
    if not variable.range or variable.outside == "stop":
        return False
    written = frame.written_numbers(variable).to_numpy()
    numbers = Distribution.of(written, frame.inspected_weights(variable))
    low, high = variable.range
    inside = numbers.part((low <= numbers.numbers) & (numbers.numbers <= high))
    return numbers.records >= _FEWEST_RECORDS and inside.records < numbers.records / 2


def _implausible(variable: Variable, numbers: Reals) -> DataIssue:
    """Quote the least and the greatest of the numbers."""
    ends = dict.fromkeys(map(spelt, numbers[[0, -1]]))
    return DataIssue(IssueKind.IMPLAUSIBLE, variable.name, tuple(ends))
