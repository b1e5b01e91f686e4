"""The data behind one round at a site that freezes them. `data_releases` has the rules.

A node reads a file that its operator named, or an app hands it records or counts:

    the data are              and are not those of the release     so the node
    the operator's file       the file has been changed            answers from the release
    what an app supplies      they may be another data set         refuses

To answer for one data set from the copy of another would give a wrong result. For that reason a
stock node also refuses a file at another path. An app's data need only be a release's in the
study's own columns. Data that are plainly another data set get releases of their own: see
`data_sets`.

A site that answered straight from its file, before an upgrade, has no copy of those records. If the
file has changed since, a study of the same columns needs an approval or a refresh.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from msgspec import structs

from fedchi2_flwr.errors import Fault, InputError, RecordsError, SiteError
from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.reading.records import Column, Records, Wanted
from fedchi2_flwr.site import data_log, data_sets
from fedchi2_flwr.site.data_file import DataFile, SourceStamp
from fedchi2_flwr.site.data_releases import ARRAY_CELL, SUPPLIED, AboutRelease, DataReleases
from fedchi2_flwr.site.data_sets import OwnDataSets
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.stats.tables import as_counts
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.origin import Reading

_CHANGED_SINCE_ANSWER = (
    "the site has no copy of the records behind its earlier answers on these columns, and its file "
    "has changed since it last answered. Its operator must run `fedchi2 site refresh`"
)
_CHOICE = (
    "`fedchi2 site refresh` if they replace those, or `fedchi2 site refresh --also` if they are of "
    "other people"
)
_OTHER_DATA = (
    "the site was given other data than its data release was made of. Its operator must run "
    f"{_CHOICE}"
)


class _First(NamedTuple):
    """Records that no release stands for, with their file unless an app supplied them."""

    copy: FrozenCopy
    file: DataFile | None = None
    source: SourceStamp | None = None
    file_date: int = 0


class RoundData:
    """Gives a round its records, and remembers which release and columns they were of.

    `plan` is the study's digest, and `holder` stands for the node. `earlier` is the release of the
    run's earlier rounds, or None in its first. `tell` gets a line for the operator if the file has
    changed, in the first round of a run.

    Attributes
    ----------
    name
        The release. If the site has none yet, this is the name that its first will have, so that a
        reply looks the same whether or not the records fit.
    """

    def __init__(
        self,
        node: Node,
        releases: DataReleases,
        tell: Callable[[str], None],
        *,
        plan: str,
        holder: str,
        earlier: str | None,
        is_approved: Callable[[], bool],
    ) -> None:
        self._node = node
        self._releases = releases
        self._tell = tell
        self._plan = plan
        self._holder = holder
        self._earlier = earlier
        self._is_approved = is_approved
        self._is_change_told = earlier is not None
        self._allowed = node.policy.columns or ()
        self.name = releases.current() or releases.next_name()
        if earlier and node.past().data.later_sets:
            # Which data set it is shows only once the app supplies it, and is checked then.
            self.name = earlier
        # What is to become a data set's first release, if the records fit.
        self._first: _First | None = None
        self._columns: set[str] = set()

    def from_file(self, file: DataFile, wanted: Wanted) -> Records:
        """Return the release's records, or those of the file if there is no release yet."""
        names = tuple(wanted.names or ())
        self._columns.update(map(canonical, names))
        if self._first is None:
            if releases := data_sets.of_file(self._node, file):
                self._use(releases)
                self._compare_file(file)
                return releases.read(self.name, wanted)
            self._check_earlier_answers(file.date(self._node.policy_path))
            copy, source = file.copy(self._allowed, names)
            self._first = _First(copy, file, source, file.date(self._node.policy_path))
            self._take(self._first)
        # The date is taken again, in case the file was written while it was read.
        self._check_earlier_answers(self._first.file_date)
        return self._first.copy.select(wanted)

    def from_frame(self, frame: object, reading: Reading, wanted: Wanted) -> Records:
        """Return the records of an app's DataFrame, if they are those of the release."""
        names = tuple(wanted.names or ())
        copy = FrozenCopy.read(frame, reading, self._allowed, names)
        self._compare_supplied(copy, names)
        return copy.select(wanted)

    def check_labels(self, labels: Records) -> None:
        """Refuse an app's class labels unless they are those of the release."""
        copy = FrozenCopy(labels)
        self._compare_supplied(copy, copy.columns)

    def check_array(self, array: object) -> None:
        """Refuse an app's array of counts unless it is that of the release."""
        try:
            counts = as_counts(array)
        except InputError as error:
            raise RecordsError(Fault.COUNTS, str(error)) from None
        name = f"{ARRAY_CELL} {counts.shape})"
        cells = Column.of(name, np.arange(counts.size))
        records = Records("the app's counts", [cells], counts.ravel())
        self._compare_supplied(FrozenCopy(records), [name])

    def note_counted(self, before_freezing: Callable[[Node], None]) -> None:
        """Record that real values are about to leave.

        From here on the records are frozen, and a refresh is compared with them.
        """
        with self._node.log_locked():
            if self._first:
                self._freeze(self._first, before_freezing)
            elif self._releases.current() != self.name:
                raise SiteError(data_log.RENEWED)
            if self._columns and self.name not in self._releases.behind(self._plan):
                self._releases.log(
                    data_log.COUNTED,
                    data_release=self.name,
                    plan=self._plan,
                    columns=sorted(self._columns),
                    holder=self._holder,
                )

    def _use(self, releases: DataReleases) -> None:
        self._releases = releases
        self.name = releases.current() or releases.next_name()
        if self._earlier not in (None, self.name):
            raise SiteError(data_log.RENEWED)

    def _take(self, first: _First) -> None:
        self._first = first
        # Nodes that share the log may be making their first releases at this very moment.
        with self._node.log_locked():
            self._use(self._data_set_of(first))

    def _freeze(self, first: _First, before_freezing: Callable[[Node], None]) -> None:
        """Make the first release, unless another run has. The caller holds the log's lock."""
        # Another node may have taken this data set's number meanwhile.
        self._take(first)
        if self._releases.current():
            return
        before_freezing(self._node)
        try:
            self._releases.add(first.copy, self._about(self.name, first))
        except InputError as error:
            # Only records that fit come this far, so a refusal by name would say that they do.
            raise RecordsError(Fault.UNREADABLE, str(error)) from None
        self._tell(f"The site's data are now frozen, as data release {self.name}")

    def _data_set_of(self, first: _First) -> DataReleases:
        """Return the data set of just these records, which can be a new one without a release.

        Records that are a change of a release are refused. The caller holds the log's lock.
        """
        own = OwnDataSets(self._node, [self._holder])
        if first.file is None:
            if releases := self._matching(own, first.copy):
                return releases
        elif releases := data_sets.of_file(self._node, first.file):
            # Another run has made the first release since the file was read.
            if not data_sets.is_current(first.copy, releases, first.copy.columns):
                raise SiteError(data_log.RENEWED)
            return releases

        if own.is_plainly_new(first.copy, is_supplied=first.file is None):
            return data_sets.unused(self._node)
        if first.file:
            raise _of_another_file(first.file)
        # The operator's command cannot ask the app, so it takes the new data from here.
        releases = own.nearest(first.copy) or data_sets.frozen(self._node)[0]
        about = structs.replace(self._about(SUPPLIED, first), holder=self._holder)
        releases.write(first.copy, about)
        raise SiteError(
            _OTHER_DATA,
            "the app's data are not those of a data release. With the node's config, less any "
            f"data-path, run {_CHOICE}",
        )

    def _matching(self, own: OwnDataSets, copy: FrozenCopy) -> DataReleases | None:
        """Return the data set whose current release gives this study the same records."""
        is_named = self._columns and self._columns <= set(copy.columns)
        return own.matching(copy, self._columns if is_named else copy.columns)

    def _compare_file(self, file: DataFile) -> None:
        about = self._releases.about(self.name)
        is_stock_node = file.site is None
        if is_stock_node and (about.source is None or not file.is_at(about.source)):
            raise _of_another_file(file)
        if not about.is_confirmed:
            self._check_earlier_answers(about.file_date)
        if self._is_change_told:
            return
        self._is_change_told = True
        if notice := self._releases.notice_of_change(self.name, file):
            self._node.log("noticed", code="data-changed", detail=notice)
            self._tell(notice)

    def _check_earlier_answers(self, file_date: int) -> None:
        """Refuse a study that could be compared with an answer from before the file changed."""
        if self._is_approved() or not self._node.policy.checks_cells:
            return
        logged = self._node.past().data
        # The rerun of a study that was last answered from this very file shows nothing new.
        own = logged.live_answers.get(self._plan)
        if own and own.began.timestamp() >= file_date:
            return
        older = logged.answered_before(file_date)
        if any(not answer.columns.isdisjoint(self._columns) for answer in older):
            raise SiteError(_CHANGED_SINCE_ANSWER)

    def _compare_supplied(self, copy: FrozenCopy, used: Collection[str]) -> None:
        self._columns.update(map(canonical, used))
        if releases := self._matching(OwnDataSets(self._node, [self._holder]), copy):
            self._use(releases)
        else:
            self._take(_First(copy))

    def _about(self, name: str, first: _First) -> AboutRelease:
        allowed = tuple(map(canonical, self._allowed))
        return AboutRelease(name, allowed, first.source, first.file_date)


def _of_another_file(file: DataFile) -> SiteError:
    return SiteError(
        _OTHER_DATA,
        f"the records of {file.path} are not those of a data release. With the node's config, "
        f"run {_CHOICE}",
    )
