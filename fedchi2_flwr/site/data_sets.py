"""Which data set a stock node's records are, where one log serves several.

Nodes that start in one folder share a log, and an app can supply one table after another. Each such
data set has releases of its own. But a changed export must not pass for a new data set, or a rerun
would show the change. So records that no release stands for are a new data set only where that is
plain. Of each data set that no other node of the same run holds, one of these must be true:

    the records                                                      for
    share no column with what it has answered                        a file or an app
    are its very records, with a further column                      an app
    are far from it in every answered column that the two share      an app

And no new column may be within a few records of an answered one that they lack.

Otherwise the node refuses, and its operator says whether they replace a data set or are another.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.site import data_log, record_changes
from fedchi2_flwr.site.data_file import DataFile
from fedchi2_flwr.site.data_log import FIRST_DATA_SET
from fedchi2_flwr.site.data_releases import SUPPLIED, DataReleases, ReleaseGoneError
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.study.labels import canonical

if TYPE_CHECKING:
    from fedchi2_flwr.site.release_comparison import ReleaseComparison


def frozen(node: Node) -> list[DataReleases]:
    """Return the data sets that have had a release, in the order in which they came."""
    folder = node.data_set(FIRST_DATA_SET).folder
    on_disk = (int(path.name) for path in folder.glob("[0-9]*") if path.name.isdecimal())
    numbers = {FIRST_DATA_SET, *node.past().data.later_sets, *on_disk}
    return [releases for releases in map(node.data_set, sorted(numbers)) if releases.current()]


def unused(node: Node) -> DataReleases:
    """Return the next data set, which has no release yet."""
    known = frozen(node)
    return node.data_set(known[-1].number + 1 if known else FIRST_DATA_SET)


def of_file(node: Node, file: DataFile) -> DataReleases | None:
    """Return the data set whose current release is of the file at this path, if there is one."""
    for releases in frozen(node):
        # A site of a federation has one data set, wherever its file is.
        if file.site is not None or releases.was_made_of(file):
            return releases
    return None


def last_refused(node: Node) -> DataReleases | None:
    """Return the data set in whose folder an app's latest refused data wait for the operator."""
    waiting = [releases for releases in frozen(node) if releases.path(SUPPLIED).exists()]
    return max(waiting, key=lambda own: own.path(SUPPLIED).stat().st_mtime_ns, default=None)


def is_current(copy: FrozenCopy, releases: DataReleases, columns: Collection[str]) -> bool:
    """Say whether a data set's current release has these columns, and just these records there."""
    try:
        release = releases.copy(releases.current() or "", columns)
    except ReleaseGoneError:
        return False
    if not set(columns) <= set(release.columns):
        return False
    return not record_changes.changes(release.records, copy.records, columns).size


class OwnDataSets:
    """The data sets and releases of one node: all but those that another node of its run holds.

    Two hospitals can have nearly the same counts, so their records could not tell them apart.
    `holders` stand for the node, as `Node.holder` gives them.
    """

    def __init__(self, node: Node, holders: Collection[str]) -> None:
        self._node = node
        self._holders = set(holders)
        logged = node.past().data
        self._beside = set().union(*map(logged.holders_beside, holders)) - self._holders

    def matching(self, copy: FrozenCopy, columns: Collection[str]) -> DataReleases | None:
        """Return the data set whose current release has just these records in a study's columns."""
        found = [own for own in self._current() if is_current(copy, own, columns)]
        if len(found) > 1:
            # Two cohorts can agree in a study's columns by chance.
            return min(found, key=lambda own: _distance(copy, own)[::-1])
        return found[0] if found else None

    def nearest(self, copy: FrozenCopy) -> DataReleases | None:
        """Return the data set of which these records are most likely a change."""
        return min(self._current(), key=lambda own: _distance(copy, own), default=None)

    def compared_with(
        self, copy: FrozenCopy, replaced: int | None = None
    ) -> list["ReleaseComparison"]:
        """Compare records with each release that is current or has answered, the newest first.

        `replaced` is the number of the data set whose current release they are to replace.
        """
        # A site that only answers from its release need not load the code that compares studies.
        from fedchi2_flwr.site.release_comparison import ReleaseComparison

        return [
            ReleaseComparison(self._node, releases, name, copy, releases.number == replaced)
            for releases in frozen(self._node)
            for name in data_log.in_order({releases.current() or "", *releases.answered()})[::-1]
            if self._holds(releases, name)
        ]

    def is_plainly_new(self, copy: FrozenCopy, is_supplied: bool) -> bool:
        """Say whether records are a new data set without the operator's word."""
        if not frozen(self._node):
            return True
        allowed = set(map(canonical, self._node.policy.columns or ()))
        # For each data set, the columns in which its current release has these very records.
        same: dict[int, frozenset[str]] = {}
        for compared in self.compared_with(copy):
            if compared.is_lost or compared.may_rename_a_column:
                return False
            number = compared.releases.number
            # If an answered column has left the policy, the further one may be it, renamed.
            if is_supplied and compared.is_same and compared.answered <= allowed:
                if compared.is_current:
                    same[number] = compared.shared
                continue
            # A refresh has compared the current release with this earlier one.
            if number in same and compared.shared <= same[number]:
                continue
            if not (compared.is_apart or (is_supplied and compared.is_far)):
                return False
        return True

    def _current(self) -> list[DataReleases]:
        return [own for own in frozen(self._node) if self._holds(own, own.current() or "")]

    def _holds(self, releases: DataReleases, name: str) -> bool:
        holders = releases.logged().holders
        # A refresh can have passed a data set from one node to another.
        if not self._holders.isdisjoint(holders.get(name, ())):
            return True
        return all(map(self._beside.isdisjoint, holders.values()))


def _distance(copy: FrozenCopy, releases: DataReleases) -> tuple[float, float]:
    """Count the columns, and then the records, in which the current release differs."""
    with suppress(ReleaseGoneError):
        release = releases.copy(releases.current() or "")
        shared = set(release.columns) & set(copy.columns)
        unshared = set(release.columns) ^ set(copy.columns)
        return len(unshared), record_changes.changes(release.records, copy.records, shared).size
    return float("inf"), float("inf")
