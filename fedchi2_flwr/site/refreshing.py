"""Making a new data release: what differs from the earlier ones, and whether that may be shown.

Results from two releases can be subtracted, and nobody checks the difference for small counts. So
the new records are compared with every earlier release that has answered, in the columns that it
answered on. With min-cell = 5:

    the new records differ                                        verdict
    in 1 to 4 records                                             refused
    in many, but in 1 to 4 in one column, or in one study's       refused
    in that a column has lost all its values, or all but 1 to 4   refused
    in 5 or more, of which only 1 to 4 have a value in a column   the operator is told
    in many, but in 1 to 4 in a study's subgroup, or one group    the operator is told
    in that a column had no values, or 1 to 4, and now has many   the operator is told
    only in columns that have never answered                      allowed

Five new records pass the second rule in every column, so a file that grows is never held up by it.
"""

import math
from collections.abc import Collection, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.reading.records import Wanted
from fedchi2_flwr.site import changed_groups, data_log
from fedchi2_flwr.site.close_records import closeness_over_time, title
from fedchi2_flwr.site.counted_records import CountedTable, tables_of_each
from fedchi2_flwr.site.data_file import DataFile, SourceStamp
from fedchi2_flwr.site.data_releases import SUPPLIED, AboutRelease, DataReleases, ReleaseGoneError
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.record_changes import Change, RecordComparison
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.text import listing

# Without min-cell nothing is refused, but the operator still hears of a difference below this.
_FEW_WITHOUT_MIN_CELL = 5
_OWN_COUNTS = (
    "So comparing results shows this site's own counts and means, small ones too. If the site must "
    "not show those, do not answer the same studies again."
)


class _Reruns(NamedTuple):
    """A release's studies: those whose rerun would be `close`, in words, and how many unknown."""

    close: list[str]
    not_compared: int


class Refresh:
    """A new release that is ready to be made. Nothing changes before `carry_out`.

    Its records are those of the `file` or the `copy`. Without either, they are those that the
    node's app last supplied.

    Attributes
    ----------
    current
        The release that it replaces, if the site has had one.
    """

    def __init__(
        self,
        node: Node,
        releases: DataReleases,
        file: DataFile | None,
        copy: FrozenCopy | None = None,
    ) -> None:
        self._copy = copy
        self._node = node
        self._releases = releases
        self._file = file
        self._allowed = node.policy.columns or ()
        self._min_cell = node.policy.min_cell
        self.current = releases.current()
        self._answered = releases.answered()

    @property
    def is_needless(self) -> bool:
        """Whether the current release is sound, and was made of this very file and policy."""
        if self._file is None or self.current is None or self._with_current is None:
            return False
        about = self._releases.about(self.current)
        if about.source is None or not self._file.is_at(about.source):
            return False
        if not about.is_confirmed and self._node.past().data.answered_before(about.file_date):
            # Studies from before an upgrade are waiting for the operator's word on these records.
            return False
        has_same_columns = set(about.allowed) == set(map(canonical, self._allowed))
        return has_same_columns and not self._file.changed_since(about.source)

    @property
    def differing_records(self) -> float:
        """In how many records the new ones differ from the current release, if that is there."""
        if self._with_current is None:
            return math.inf
        comparison, shared = self._with_current
        return comparison.change(shared).size

    @property
    def is_unrelated(self) -> bool:
        """Whether the records could be another data set, by the rule in `data_sets`."""
        for name in {self.current or "", *self._answered}:
            compared = self._compared_with(name, None)
            if compared is None:
                return False
            comparison, shared = compared
            added, removed = comparison.change(shared)
            common = self._size - added
            # That is half of the smaller of the two, or more.
            if shared and common >= min(added, removed):
                return False
            if name not in self._answered:
                continue
            answered = frozenset().union(*self._answered[name])
            try:
                self._refuse_small_changes(name, comparison, sorted(shared & answered))
            except InputError:
                return False
            if self._reruns(name).close:
                return False
        return True

    def account(self) -> list[str]:
        """Say what differs and what comparing results would show, or raise InputError to refuse."""
        copy, _ = self._new
        sentences = [self._summary()]
        for column, fault in copy.faults.items():
            sentences.append(f"A study of {column!r} will fail: {fault.detail.rstrip('.')}.")
        exposures = [
            sentence
            for name in reversed(data_log.in_order(self._answered))
            for sentence in self._judged(name)
        ]
        if self._node.past().data.has_live_answers:
            exposures.append(
                "The site has also answered straight from its file, and cannot tell how the "
                "records differ from those behind such results. If only a few do, comparing "
                "results shows those people's whole records."
            )
        if not exposures:
            exposures = ["No earlier result is of records that differ, so comparing shows nothing."]
        return sentences + exposures

    def changes_any_of(self, columns: Collection[str]) -> bool:
        """Say whether a study of these columns would get other records than it gets now."""
        if self.current is None:
            return False
        if self._with_current is None:
            return True
        comparison, shared = self._with_current
        # A column that leaves one release and returns in a later one may have changed meanwhile.
        if not shared.issuperset(map(canonical, columns)):
            return True
        return bool(comparison.change(columns).size)

    def carry_out(self) -> str:
        """Make the release, and return its name. The caller holds the log's lock."""
        releases = self._releases
        copy, source = self._new
        name = releases.next_name()
        allowed = tuple(map(canonical, self._allowed))
        date = self._file.date(self._node.policy_path) if self._file else 0
        releases.add(copy, AboutRelease(name, allowed, source, date, is_confirmed=True))
        releases.cut_down_earlier()
        return name

    def check_nothing_happened(self) -> None:
        """Refuse if the `account` is out of date. The caller holds the log's lock."""
        if self.current != self._releases.current() or self._answered != self._releases.answered():
            raise InputError("the site's node has answered meanwhile; run the command again")

    @cached_property
    def _new(self) -> tuple[FrozenCopy, SourceStamp | None]:
        if self._copy:
            return self._copy, None
        if self._file is None:
            if not self._releases.path(SUPPLIED).exists():
                raise InputError(
                    "the node config has no data-path, and the node's app has supplied no other "
                    "data than those of its release"
                )
            return self._releases.copy(SUPPLIED), None
        copy, source = self._file.copy(self._allowed)
        # This refuses a file of counts that is given as records.
        copy.select(Wanted(copy.columns, copy.columns))
        return copy, source

    @cached_property
    def _with_current(self) -> tuple[RecordComparison, frozenset[str]] | None:
        """The comparison with the current release and their shared columns, unless it is gone."""
        return self._compared_with(self.current, None) if self.current else None

    def _compared_with(
        self, name: str, columns: Collection[str] | None
    ) -> tuple[RecordComparison, frozenset[str]] | None:
        try:
            old = self._releases.copy(name, columns)
        except ReleaseGoneError:
            return None
        new, _ = self._new
        shared = frozenset(old.columns) & frozenset(new.columns)
        return RecordComparison(old.records, new.records, shared), shared

    @property
    def _size(self) -> int:
        copy, _ = self._new
        return int(copy.records.weights.sum())

    def _summary(self) -> str:
        copy, _ = self._new
        summary = f"{copy.records.origin} has {_records(self._size)}."
        if self.current and self._with_current:
            comparison, shared = self._with_current
            summary += f" {_difference(comparison.change(shared), self.current)}"
        return summary

    def _judged(self, name: str) -> Iterator[str]:
        """Compare the new records with a release that has answered."""
        answered = frozenset().union(*self._answered[name])
        compared = self._with_current
        if name != self.current:
            compared = self._compared_with(name, answered)
        if compared is None:
            yield self._about_lost(name)
            return
        comparison, shared = compared
        columns = sorted(shared & answered)
        change = comparison.change(columns)
        if not change.size:
            return
        self._refuse_small_changes(name, comparison, columns)
        yield (
            f"Comparing a new result with one from release {name} shows the counts and means of "
            f"the {_records(change.size)} in which they differ. No small count among those is "
            "hidden."
        )
        sparse = [one for one in columns if self._is_small(comparison.change([one], filled=True))]
        if sparse:
            yield (
                f"Fewer than {self._min_cell} of those have a value in {listing(sparse)}. "
                "Comparing can show those people's own values."
            )
        if were_empty := [one for one in columns if self._is_filled_anew(*comparison.filled(one))]:
            yield (
                f"Release {name} has fewer than {self._min_cell} records with a value in "
                f"{listing(were_empty)}. {_OWN_COUNTS}"
            )
        yield from self._about_reruns(name)

    def _is_filled_anew(self, before: int, after: int) -> bool:
        return before < self._min_cell <= after

    def _about_reruns(self, name: str) -> Iterator[str]:
        """Name each study that a release answered, if its rerun would differ in only a few records.

        The last sentence counts those that could not be compared, if there are any.
        """
        close, not_compared = self._reruns(name)
        for closest in close:
            yield (
                f"From release {name}, a rerun of {closest}. Comparing the two results can show "
                "those people's whole records."
            )
        if not_compared:
            yield (
                f"Release {name}: {not_compared:,} of its studies could not be compared. A rerun "
                "of those may differ in only a few records."
            )

    def _reruns(self, name: str) -> _Reruns:
        studies = self._releases.logged().plans
        digests = [digest for digest in studies if name in studies[digest]]
        logged = self._node.past().plans
        plans = [plan for one in digests if one in logged and (plan := logged[one].plan())]
        not_compared = len(digests) - len(plans)

        copy, _ = self._new
        new = tables_of_each(plans, copy.select)
        old = tables_of_each(plans, partial(self._releases.read, name))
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
            (closeness, title(now), changed_groups.grouping(now).name)
            for now, then in zip(new, old, strict=True)
            if (closeness := closeness_over_time(now, then, few))
        ]
        if not found:
            return None
        closeness, table, grouping = min(found)
        where = f" in one group of {grouping!r}" if closeness.is_of_a_part else ""
        return f"the {table} would differ in only {_records(closeness.records)}{where}"

    def _refuse_small_changes(
        self, name: str, comparison: RecordComparison, columns: list[str]
    ) -> None:
        least = self._min_cell
        studied = sorted(sorted(used.intersection(columns)) for used in self._answered[name])
        for part in [columns, *([column] for column in columns), *studied]:
            change = comparison.change(part)
            if self._is_small(change):
                where = "" if part == columns else f" in {listing(part)}"
                raise InputError(
                    f"the new data differ from release {name} in only {_records(change.size)}"
                    f"{where}, which comparing two results would show. Nothing was changed. "
                    f"Refresh once at least {least} records differ{where}"
                )
        for column in columns:
            before, after = comparison.filled(column)
            if after < least <= before:
                raise InputError(
                    f"the new data have {_records(after)} with a value in {column!r}, where "
                    f"release {name} has {before:,}. Comparing two results would show this site's "
                    "own counts. Nothing was changed. Check the export"
                )

    def _about_lost(self, name: str) -> str:
        """Warn of a release that is gone, or refuse by its number of records, which the log has."""
        before = self._releases.logged().sizes.get(name)
        if before is not None and self._size < self._min_cell <= before:
            raise InputError(
                f"the new data have {_records(self._size)}, where release {name} had {before:,}. "
                "Comparing two results would show this site's own counts. Check the export"
            )
        if before is not None and 0 < (gap := abs(self._size - before)) < self._min_cell:
            raise InputError(
                f"the new data have {_records(self._size)}, where release {name} had {before:,}, "
                f"so as few as {gap} may differ. That release is gone, and the site cannot tell. "
                f"Refresh once the two numbers are at least {self._min_cell} apart"
            )
        if before is not None and self._is_filled_anew(before, self._size):
            return f"Release {name} had {_records(before)}. {_OWN_COUNTS}"
        had = "" if before is None else f" It had {_records(before)}."
        return (
            f"Release {name} has been deleted or damaged, so the site cannot compare with it.{had} "
            "If only a few records differ, comparing results shows those people's whole records."
        )

    def _is_small(self, change: Change) -> bool:
        return 0 < change.size < self._min_cell


def _difference(change: Change, name: str) -> str:
    if not change.size:
        return f"None differs from release {name}."
    verb = "differs" if change.size == 1 else "differ"
    return (
        f"{_records(change.size)} {verb} from release {name}: {change.added:,} new or corrected, "
        f"and {change.removed:,} gone or corrected."
    )


def _records(count: int) -> str:
    return "1 record" if count == 1 else f"{count:,} records"
