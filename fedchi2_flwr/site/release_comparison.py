"""New records beside one release: how they differ, and what comparing results would show.

Results from two releases can be subtracted, and nobody checks the difference for small counts. So
new records are compared with a release in the columns that it answered on. With min-cell = 5:

    the new records differ                                        that is
    in 1 to 4 records                                             an objection
    in many, but in 1 to 4 in one column, or in one study's       an objection
    in that a column has lost all its values, or all but 1 to 4   an objection
    in 5 or more, of which only 1 to 4 have a value in a column   a warning
    in many, but in 1 to 4 in a study's subgroup, or one group    a warning
    in that a column had no values, or 1 to 4, and now has many   a warning
    in that a column is gone                                      a warning
    only in columns that have never answered                      nothing

Five new records pass the second rule in every column, so a file that grows is never held up by it.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.site.close_records import closeness_over_time, title
from fedchi2_flwr.site.counted_records import CountedTable, tables_of_each
from fedchi2_flwr.site.data_log import FIRST_DATA_SET
from fedchi2_flwr.site.data_releases import ARRAY_CELL, DataReleases, ReleaseGoneError
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.record_changes import Change, RecordComparison, changes
from fedchi2_flwr.text import listing

# Without min-cell nothing is refused, but the operator still hears of a difference below this.
_FEW_WITHOUT_MIN_CELL = 5
# Records are far from a release if one in this many differs, and this many times min-cell
# are new, and as many gone.
_FAR = 4
# Each is a comparison of all records. With more than this, the operator decides.
_MOST_RENAMINGS = 100
_OWN_COUNTS = (
    "So comparing results shows this site's own counts and means, small ones too. If the site must "
    "not show those, do not answer the same studies again."
)


class Objection(NamedTuple):
    """A difference that comparing results must not show, and what the operator can do about it.

    It is `of_emptiness` if the new records lack values that the release has.
    """

    finding: str
    advice: str
    of_emptiness: bool = False


class _Reruns(NamedTuple):
    """A release's studies: those whose rerun would be `close`, in words, and how many unknown."""

    close: list[str]
    not_compared: int


class ReleaseComparison:
    """The records of a `copy`, beside the release of this `name`.

    A current release can still answer, unless it `is_replaced`. So it is taken to have answered all
    that its data set has.

    Attributes
    ----------
    label
        What the operator is told of the release. Two data sets can have releases of one name.
    answered
        The columns that it has answered on.
    shared
        The columns that both have.
    """

    def __init__(
        self, node: Node, releases: DataReleases, name: str, copy: FrozenCopy, is_replaced: bool
    ) -> None:
        self._node = node
        self._name = name
        self._copy = copy
        self._min_cell = node.policy.min_cell
        self._size = size_of(copy)
        self.releases = releases
        self.label = name
        if releases.number != FIRST_DATA_SET:
            self.label += f" of data set {releases.number}"
        self.is_current = name == releases.current()

        answered = releases.answered()
        self._studied = answered.get(name, frozenset())
        if self.is_current and not is_replaced:
            self._studied = frozenset().union(*answered.values())
        self.has_answered = name in answered or bool(self._studied)
        self.answered: frozenset[str] = frozenset().union(*self._studied)

        self._old: FrozenCopy | None = None
        with suppress(ReleaseGoneError):
            self._old = releases.copy(name)
        self.is_lost = self._old is None
        self.shared = frozenset(self._old.columns if self._old else ()) & frozenset(copy.columns)
        self._columns = sorted(self.shared & self.answered)

    @cached_property
    def change(self) -> Change:
        """The difference in all the columns that both have."""
        return self._records.change(self.shared)

    def differs_in(self, columns: frozenset[str]) -> bool:
        """Say whether a study of these columns could get other records than the release gave."""
        if self.is_lost or not columns <= self.shared:
            return True
        return bool(self._records.change(columns).size)

    @property
    def has_same_columns(self) -> bool:
        """Whether neither has a column that the other lacks."""
        return self._old is not None and set(self._old.columns) == set(self._copy.columns)

    @property
    def is_same(self) -> bool:
        """Whether the two share columns, and have the very same records there."""
        return bool(self.shared) and not self.change.size

    @property
    def may_rename_a_column(self) -> bool:
        """Whether a new column could be an answered one that is gone, but for a few records."""
        if self._old is None:
            return True
        # With no column to go by, unrelated ones too often have close counts by chance.
        if not self.shared:
            return False
        gone = self.answered.intersection(self._old.columns) - self.shared
        pairs = list(product(gone, set(self._copy.columns) - self.shared))
        if len(pairs) > _MOST_RENAMINGS:
            return True
        new = self._copy.records
        for old_name, new_name in pairs:
            renamed = replace(new.column(new_name), name=old_name)
            as_before = replace(new, columns=[*map(new.column, self._columns), renamed])
            if self._is_small(changes(self._old.records, as_before, [*self._columns, old_name])):
                return True
        return False

    @property
    def is_apart(self) -> bool:
        """Whether the two share no answered column, and nothing else in them is nearly the same."""
        if self._columns:
            return False
        # An array that has gained a row shares no column, so only its total can tell.
        are_arrays = self._old is not None and _is_array(self._old) and _is_array(self._copy)
        return not ((self.shared or are_arrays) and self._is_small(self.change))

    @property
    def is_far(self) -> bool:
        """Whether much differs in each answered column, with nothing to object to or warn of."""
        if self._old is None or not self._columns:
            return False
        larger = max(self._size, size_of(self._old))
        for column in self._columns:
            change = self._records.change([column])
            # Data that have only grown, or shrunk, are the same people however many differ.
            if change.size < larger / _FAR or min(change) < max(1, _FAR * self._min_cell):
                return False
        return not any(self.objections()) and not any(self._warnings())

    def about_whole_records(self) -> Objection | None:
        """Object if only a few whole records differ, which two cohorts seldom do by chance."""
        # One column of several is only a margin, and margins can be close.
        is_whole = len(self.shared) > 1 or self.shared == set(self._copy.columns)
        if self.is_lost or not is_whole or not self._is_small(self.change):
            return None
        return self._about_few(self.change, where="")

    def objections(self) -> Iterator[Objection]:
        """Yield each difference that would show a few records, or the site's own counts."""
        if self.is_lost:
            yield from self._objections_by_size()
            return
        columns = self._columns
        studied = (tuple(sorted(used.intersection(columns))) for used in self._studied)
        parts = [tuple(columns), *((column,) for column in columns), *sorted(studied)]
        for part in dict.fromkeys(parts):
            change = self._records.change(part)
            if self._is_small(change):
                where = f" in {listing(part)}" if 0 < len(part) < len(columns) else ""
                yield self._about_few(change, where)
        for column in columns:
            before, after = self._records.filled(column)
            if after < self._min_cell <= before:
                yield Objection(
                    f"the new data have {records(after)} with a value in {column!r}, where "
                    f"release {self.label} has {before:,}. Comparing two results would show this "
                    "site's own counts",
                    "Check the export",
                    of_emptiness=True,
                )

    def exposures(self) -> Iterator[str]:
        """Say what comparing results would show. There is no sentence only if that is nothing."""
        if self.is_lost:
            yield self._about_lost()
            return
        gone = sorted(self.answered - self.shared)
        change = self._records.change(self._columns)
        if not gone and not change.size:
            return
        if gone:
            yield (
                f"Release {self.label} answered on {listing(gone)}, which the new data lack, so "
                "the site cannot compare there. If the same values are there under another name, "
                "comparing results shows any change in them, even that of one record."
            )
        if change.size:
            yield (
                f"Comparing a new result with one from release {self.label} shows the counts and "
                f"means of the {records(change.size)} in which they differ. No small count among "
                "those is hidden."
            )
        yield from self._warnings()
        if not_compared := self._reruns.not_compared:
            yield (
                f"Release {self.label}: {not_compared:,} of its studies could not be compared. A "
                "rerun of those may differ in only a few records."
            )

    @cached_property
    def _records(self) -> RecordComparison:
        if self._old is None:
            raise ReleaseGoneError("the site's data release is missing or damaged")
        return RecordComparison(self._old.records, self._copy.records, self.shared)

    def _about_few(self, change: Change, where: str) -> Objection:
        return Objection(
            f"the new data differ from release {self.label} in only {records(change.size)}{where}, "
            "which comparing two results would show",
            f"Refresh once at least {self._min_cell} records differ{where}",
        )

    def _warnings(self) -> Iterator[str]:
        compared, columns = self._records, self._columns
        sparse = [one for one in columns if self._is_small(compared.change([one], filled=True))]
        if sparse:
            yield (
                f"Fewer than {self._min_cell} of those have a value in {listing(sparse)}. "
                "Comparing can show those people's own values."
            )
        if were_empty := [one for one in columns if self._is_filled_anew(*compared.filled(one))]:
            yield (
                f"Release {self.label} has fewer than {self._min_cell} records with a value in "
                f"{listing(were_empty)}. {_OWN_COUNTS}"
            )
        for closest in self._reruns.close:
            yield (
                f"From release {self.label}, a rerun of {closest}. Comparing the two results can "
                "show those people's whole records."
            )

    @cached_property
    def _reruns(self) -> _Reruns:
        studies = self.releases.logged().plans
        digests = [digest for digest in studies if self._name in studies[digest]]
        logged = self._node.past().plans
        plans = [plan for one in digests if one in logged and (plan := logged[one].plan())]
        not_compared = len(digests) - len(plans)

        new = tables_of_each(plans, self._copy.select)
        old = tables_of_each(plans, partial(self.releases.read, self._name))
        close: dict[str, None] = {}
        for plan, new_tables, old_tables in zip(plans, new, old, strict=True):
            if new_tables is None or old_tables is None:
                not_compared += 1
            elif closest := self._closest(new_tables, old_tables):
                close[closest] = None
            elif any(variable.vocabulary for variable in plan.question.variables):
                # Its tables hold a text's records, and not which terms they have.
                not_compared += 1
        return _Reruns(list(close), not_compared)

    def _closest(self, new: list[CountedTable], old: list[CountedTable]) -> str | None:
        """Describe the plainest difference of only a few records in one study's tables, if any."""
        few = self._min_cell or _FEW_WITHOUT_MIN_CELL
        found = [
            (closeness, title(now))
            for now, then in zip(new, old, strict=True)
            if (closeness := closeness_over_time(now, then, few))
        ]
        if not found:
            return None
        closeness, table = min(found)
        where = f" {closeness.part}" if closeness.is_of_a_part else ""
        return f"the {table} would differ in only {records(closeness.records)}{where}"

    def _objections_by_size(self) -> Iterator[Objection]:
        """Judge by the number of records, which is all that the log has of a lost release."""
        before = self.releases.logged().sizes.get(self._name)
        if before is None:
            return
        sizes = (
            f"the new data have {records(self._size)}, where release {self.label} had {before:,}"
        )
        if self._size < self._min_cell <= before:
            yield Objection(
                f"{sizes}. Comparing two results would show this site's own counts",
                "Check the export",
            )
        if 0 < (gap := abs(self._size - before)) < self._min_cell:
            yield Objection(
                f"{sizes}, so as few as {gap} may differ. That release is gone, and the site "
                "cannot tell",
                f"Refresh once the two numbers are at least {self._min_cell} apart",
            )

    def _about_lost(self) -> str:
        before = self.releases.logged().sizes.get(self._name)
        if before is not None and self._is_filled_anew(before, self._size):
            return f"Release {self.label} had {records(before)}. {_OWN_COUNTS}"
        had = "" if before is None else f" It had {records(before)}."
        return (
            f"Release {self.label} has been deleted or damaged, so the site cannot compare with "
            f"it.{had} If only a few records differ, comparing results shows those people's whole "
            "records."
        )

    def _is_filled_anew(self, before: int, after: int) -> bool:
        return before < self._min_cell <= after

    def _is_small(self, change: Change) -> bool:
        return 0 < change.size < self._min_cell


def size_of(copy: FrozenCopy) -> int:
    """Count the records of a copy."""
    return int(copy.records.weights.sum())


def records(count: int) -> str:
    """Put a number of records in words."""
    return "1 record" if count == 1 else f"{count:,} records"


def _is_array(copy: FrozenCopy) -> bool:
    return any(column.name.startswith(ARRAY_CELL) for column in copy.records.columns)
