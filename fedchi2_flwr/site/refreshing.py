"""Making a new data release: which data set it is of, and whether its difference may be shown.

The new records are compared with every release of the node that has answered, in any data set.
An objection of `release_comparison` refuses the refresh, and the operator hears each warning.

With `also`, the operator states that the records are of other people, and they become a further
data set. Two cohorts can be close in a column by chance, so an objection is then only a warning.
Whole records that differ in 1 to 4 are still refused.
"""

import os
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.reading.records import Wanted
from fedchi2_flwr.site import data_sets
from fedchi2_flwr.site.data_file import DataFile, SourceStamp
from fedchi2_flwr.site.data_releases import SUPPLIED, AboutRelease, DataReleases, ReleaseGoneError
from fedchi2_flwr.site.data_sets import OwnDataSets
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.release_comparison import Objection, ReleaseComparison, records, size_of
from fedchi2_flwr.study.labels import canonical

_IF_OTHER_PEOPLE = "If these are other people, `fedchi2 site refresh --also` keeps both data sets"


class _New(NamedTuple):
    """The new records, with their file's stamp, or else what stands for the app's node."""

    copy: FrozenCopy
    source: SourceStamp | None = None
    holder: str = ""


class Refresh:
    """A new release that is ready to be made. Nothing changes before `carry_out`.

    Its records are those of the `file` or, without one, those of an app that the node last refused.

    Attributes
    ----------
    current
        The release that it replaces, if there is one.
    """

    def __init__(self, node: Node, file: DataFile | None, also: bool = False) -> None:
        self._node = node
        self._file = file
        self._also = also
        self._allowed = node.policy.columns or ()
        self._state = self._state_now()
        self._waiting = None if file else data_sets.last_refused(node)
        self._of_file = data_sets.of_file(node, file) if file else None
        self._releases = self._data_set()
        self.current = self._releases.current()

    @property
    def is_needless(self) -> bool:
        """Whether the current release is sound, and was made of this very file and policy."""
        if self._file is None or self.current is None:
            return False
        try:
            about = self._releases.about(self.current)
            self._releases.copy(self.current)
        except ReleaseGoneError:
            return False
        if about.source is None or not self._file.is_at(about.source):
            return False
        if not about.is_confirmed and self._node.past().data.answered_before(about.file_date):
            # Studies from before an upgrade are waiting for the operator's word on these records.
            return False
        has_same_columns = set(about.allowed) == set(map(canonical, self._allowed))
        return has_same_columns and not self._file.changed_since(about.source)

    def account(self) -> list[str]:
        """Say what differs and what comparing results would show, or raise InputError to refuse."""
        sentences = [self._summary()]
        if self.current and not self._of_file:
            sentences.append(f"They replace the data of that release. {_IF_OTHER_PEOPLE}.")
        for column, fault in self._new.copy.faults.items():
            sentences.append(f"A study of {column!r} will fail: {fault.detail.rstrip('.')}.")
        exposures = [sentence for compared in self._compared for sentence in self._judged(compared)]
        if exposures and self._also:
            sentences.append(
                "They become a further data set, on your word that they are of other people. If "
                "they are not, the following holds."
            )
        if self._node.past().data.has_live_answers:
            exposures.append(
                "The site has also answered straight from its file, and cannot tell how the "
                "records differ from those behind such results. If only a few do, comparing "
                "results shows those people's whole records."
            )
        if self._node.past().data.is_rebuilt:
            exposures.append(
                "The site may have answered from an earlier folder, and cannot compare with those "
                "results. If only a few records differ, comparing can show them whole."
            )
        if not exposures:
            exposures = ["No earlier result is of records that differ, so comparing shows nothing."]
        return sentences + exposures

    def changes_any_of(self, columns: Collection[str]) -> bool:
        """Say whether a study of these columns would get other records than it gets now."""
        if self._with_current is None:
            return False
        return self._with_current.differs_in(frozenset(map(canonical, columns)))

    def carry_out(self) -> str:
        """Make the release, and return its name. The caller holds the log's lock."""
        releases = self._releases
        copy, source, holder = self._new
        name = releases.next_name()
        allowed = tuple(map(canonical, self._allowed))
        date = self._file.date(self._node.policy_path) if self._file else 0
        about = AboutRelease(name, allowed, source, date, is_confirmed=True, holder=holder)
        releases.add(copy, about)
        (self._waiting or releases).path(SUPPLIED).unlink(missing_ok=True)
        releases.cut_down_earlier()
        return name

    def check_nothing_happened(self) -> None:
        """Refuse if the `account` is out of date. The caller holds the log's lock."""
        if self._state != self._state_now():
            raise InputError("the site's node has answered meanwhile; run the command again")

    def _state_now(self) -> list[object]:
        return [(own.current(), own.answered()) for own in data_sets.frozen(self._node)]

    def _data_set(self) -> DataReleases:
        if self._also and self._of_file:
            raise InputError(
                "the file at this data-path has a data release already. Refresh it without "
                "`--also`, or give the other people's file a path of its own"
            )
        if self._also:
            return data_sets.unused(self._node)
        if self._of_file:
            return self._of_file
        nearest = OwnDataSets(self._node, [self._holder]).nearest(self._new.copy)
        return nearest or data_sets.unused(self._node)

    @property
    def _holder(self) -> str:
        return os.path.abspath(self._file.path) if self._file else self._new.holder

    @cached_property
    def _new(self) -> _New:
        if self._file:
            copy, source = self._file.copy(self._allowed)
            # This refuses a file of counts that is given as records.
            copy.select(Wanted(copy.columns, copy.columns))
            return _New(copy, source)
        if self._waiting is None:
            raise InputError(
                "the node config has no data-path, and the node's app has supplied no other "
                "data than those of its release"
            )
        return _New(self._waiting.copy(SUPPLIED), holder=self._waiting.about(SUPPLIED).holder)

    @cached_property
    def _compared(self) -> list[ReleaseComparison]:
        """The comparisons with the node's releases, and with all of the data set that changes."""
        replaced = self._releases.logged().holders.values()
        own = OwnDataSets(self._node, {self._holder}.union(*replaced))
        return own.compared_with(self._new.copy, replaced=self._releases.number)

    @cached_property
    def _with_current(self) -> ReleaseComparison | None:
        if self.current is None:
            return None
        return ReleaseComparison(
            self._node, self._releases, self.current, self._new.copy, is_replaced=True
        )

    def _summary(self) -> str:
        copy = self._new.copy
        summary = f"{copy.records.origin} has {records(size_of(copy))}."
        if self._with_current and not self._with_current.is_lost:
            summary += f" {_difference(self._with_current)}"
        return summary

    def _judged(self, compared: ReleaseComparison) -> Iterator[str]:
        """Yield what the operator must know of one comparison, or raise InputError to refuse."""
        if self._also and (objection := compared.about_whole_records()):
            raise InputError(f"{_refusal(objection)}. Records so alike cannot be another data set")
        if not compared.has_answered:
            return
        is_other_data_set = compared.releases.number != self._releases.number
        for objection in compared.objections():
            # One cohort can lack a column's values for good, so waiting would not help it.
            if not self._also and not (is_other_data_set and objection.of_emptiness):
                advice = "" if self._of_file else f". {_IF_OTHER_PEOPLE}"
                raise InputError(_refusal(objection) + advice)
            yield f"{objection.finding[0].upper()}{objection.finding[1:]}."
        yield from compared.exposures()


def _refusal(objection: Objection) -> str:
    return f"{objection.finding}. Nothing was changed. {objection.advice}"


def _difference(compared: ReleaseComparison) -> str:
    change = compared.change
    release = f"release {compared.label}"
    if not compared.has_same_columns:
        release += " in the columns that both have"
    if not change.size:
        return f"None differs from {release}."
    verb = "differs" if change.size == 1 else "differ"
    return (
        f"{records(change.size)} {verb} from {release}: {change.added:,} new or corrected, "
        f"and {change.removed:,} gone or corrected."
    )
