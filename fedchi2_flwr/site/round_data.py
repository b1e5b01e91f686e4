"""The data behind one round at a site that freezes them. `data_releases` has the rules.

A node reads a file that its operator named, or an app hands it records or counts:

    the data are              and are not those of the release     so the node
    the operator's file       the file has been changed            answers from the release
    what an app supplies      they may be another data set         refuses

To answer for one data set from the copy of another would give a wrong result. For that reason a
stock node also refuses a file at another path: two nodes may be sharing one log.
"""

from collections.abc import Callable, Collection

import numpy as np

from fedchi2_flwr.errors import Fault, InputError, RecordsError, SiteError
from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.reading.records import Column, Records, Wanted
from fedchi2_flwr.site import data_log, record_changes
from fedchi2_flwr.site.data_file import DataFile, SourceStamp
from fedchi2_flwr.site.data_releases import SUPPLIED, AboutRelease, DataReleases
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.stats.tables import as_counts
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.origin import Reading

# The one column of an array of counts, seen as records: the position of each record's cell.
_CELL = "(the site's own array)"
_OTHER_DATA = (
    "the site was given other data than its data release was made of. Its operator must run "
    "`fedchi2 site refresh`"
)


class RoundData:
    """Gives a round its records, and remembers which release and columns they were of.

    `tell` gets a line for the operator if the file has changed, in the first round of a run.

    Attributes
    ----------
    name
        The release. If the site has none yet, this is the name that its first will have, so that a
        reply looks the same whether or not the records fit.
    """

    def __init__(
        self, node: Node, releases: DataReleases, tell: Callable[[str], None], is_first_round: bool
    ) -> None:
        self._node = node
        self._releases = releases
        self._tell = tell
        self._is_change_told = not is_first_round
        self._allowed = node.policy.columns or ()
        current = releases.current()
        self.name = current or releases.next_name()
        self._is_frozen = current is not None
        # What is to become the first release, if the records fit.
        self._first: tuple[FrozenCopy, SourceStamp | None] | None = None
        self._columns: set[str] = set()

    def from_file(self, file: DataFile, wanted: Wanted) -> Records:
        """Return the release's records, or those of the file if there is no release yet."""
        names = tuple(wanted.names or ())
        self._columns.update(map(canonical, names))
        if not self._is_frozen:
            self._first = self._first or file.copy(self._allowed, names)
            copy, _ = self._first
            return copy.select(wanted)
        self._compare_file(file)
        return self._releases.read(self.name, wanted)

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
            counts = as_counts(array).ravel()
        except InputError as error:
            raise RecordsError(Fault.COUNTS, str(error)) from None
        cells = Column.of(_CELL, np.arange(len(counts)))
        self._compare_supplied(FrozenCopy(Records("the app's counts", [cells], counts)), [_CELL])

    def note_counted(self, plan: str, before_freezing: Callable[[Node], None]) -> None:
        """Record that real values are about to leave, for the plan with this digest.

        From here on the records are frozen, and a refresh is compared with them.
        """
        releases = self._releases
        with self._node.log_locked():
            current = releases.current()
            if self._first and current is None:
                before_freezing(self._node)
                self._freeze(*self._first)
            elif current != self.name:
                raise SiteError(data_log.RENEWED)
            elif self._first and not self._is_the_release(self._first[0]):
                # Another run has made the first release meanwhile.
                raise SiteError(_OTHER_DATA)
            if self._columns and self.name not in releases.behind(plan):
                columns = sorted(self._columns)
                self._node.log(data_log.COUNTED, data_release=self.name, plan=plan, columns=columns)

    def _freeze(self, copy: FrozenCopy, source: SourceStamp | None) -> None:
        about = self._about(self.name, source)
        try:
            self._releases.add(copy, about)
        except InputError as error:
            # Only records that fit come this far, so a refusal by name would say that they do.
            raise RecordsError(Fault.UNREADABLE, str(error)) from None
        self._tell(f"The site's data are now frozen, as data release {self.name}")

    def _compare_file(self, file: DataFile) -> None:
        source = self._releases.about(self.name).source
        is_stock_node = file.site is None
        if is_stock_node and (source is None or not file.is_at(source)):
            raise SiteError(
                _OTHER_DATA,
                f"data release {self.name} was not made of {file.path}. To answer from that file, "
                "run `fedchi2 site refresh`. If several nodes share this log, give each its own "
                "log-path",
            )
        if self._is_change_told:
            return
        self._is_change_told = True
        if notice := self._releases.notice_of_change(self.name, file):
            self._node.log("noticed", code="data-changed", detail=notice)
            self._tell(notice)

    def _compare_supplied(self, copy: FrozenCopy, used: Collection[str]) -> None:
        self._columns.update(map(canonical, used))
        if not self._is_frozen:
            self._first = copy, None
        elif not self._is_the_release(copy):
            # The operator's command cannot ask the app, so it takes the new data from here.
            with self._node.log_locked():
                self._releases.write(copy, self._about(SUPPLIED, None))
            raise SiteError(
                _OTHER_DATA,
                f"the app's data are not those of data release {self.name}. To answer from them, "
                "run `fedchi2 site refresh` with the node's config, less any data-path. If "
                "several nodes share this log, give each its own log-path",
            )

    def _is_the_release(self, copy: FrozenCopy) -> bool:
        frozen = self._releases.copy(self.name)
        if set(frozen.columns) != set(copy.columns):
            return False
        return not record_changes.changes(frozen.records, copy.records, copy.columns).size

    def _about(self, name: str, source: SourceStamp | None) -> AboutRelease:
        return AboutRelease(name, tuple(map(canonical, self._allowed)), source)
