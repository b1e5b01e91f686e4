"""Which data set a stock node's records are, where one log serves several.

Nodes that start in one folder share a log, and an app can supply one table after another. Each such
data set has releases of its own. But a changed export must not pass for a new data set, or a rerun
would show the change. So records that no release stands for are a new data set only if, of each
earlier one, one of these holds:

- Another node of the same run holds it. Two hospitals can have nearly the same counts, so their
  records could not tell this.
- The two share under half of their records, and a refresh from the one to the other would neither
  be refused nor name a study whose rerun differs in a few records.

Otherwise they are a change of the nearest data set, which only its operator can release.
"""

from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.site import record_changes
from fedchi2_flwr.site.data_file import DataFile
from fedchi2_flwr.site.data_log import FIRST_DATA_SET
from fedchi2_flwr.site.data_releases import DataReleases
from fedchi2_flwr.site.node import Node


def frozen(node: Node) -> list[DataReleases]:
    """Return the data sets that have had a release, in the order in which they came."""
    folder = node.data_set(FIRST_DATA_SET).folder
    on_disk = (int(path.name) for path in folder.glob("[0-9]*") if path.name.isdecimal())
    numbers = {FIRST_DATA_SET, *node.past().data.later_sets, *on_disk}
    return [releases for releases in map(node.data_set, sorted(numbers)) if releases.current()]


def of_file(node: Node, file: DataFile) -> DataReleases | None:
    """Return the data set that has had a release of the file at this path, if any has."""
    for releases in frozen(node):
        # A site of a federation has one data set, wherever its file is.
        if file.site is not None or releases.was_made_of(file):
            return releases
    return None


def of_copy(node: Node, copy: FrozenCopy) -> DataReleases | None:
    """Return the data set whose current release has just these records, if any has."""
    return next((releases for releases in frozen(node) if is_current(copy, releases)), None)


def is_current(copy: FrozenCopy, releases: DataReleases) -> bool:
    """Say whether a data set's current release has just these records."""
    release = releases.copy(releases.current() or "")
    if set(release.columns) != set(copy.columns):
        return False
    return not record_changes.changes(release.records, copy.records, copy.columns).size


def for_other_records(node: Node, copy: FrozenCopy, holder: str) -> DataReleases:
    """Return the data set of which these records are a change, or else a new one without a release.

    `holder` stands for the node that has them, as `Node.holder` gives it.
    """
    known = frozen(node)
    if not known:
        return node.data_set(FIRST_DATA_SET)
    # A site that has one data set need not load the code that compares studies.
    from fedchi2_flwr.site.refreshing import Refresh

    beside = node.past().data.holders_beside(holder)
    refreshes = {
        releases: Refresh(node, releases, file=None, copy=copy)
        for releases in known
        if beside.isdisjoint(releases.logged().holders)
    }
    changed = [releases for releases, refresh in refreshes.items() if not refresh.is_unrelated]
    if changed:
        return min(changed, key=lambda releases: refreshes[releases].differing_records)
    return node.data_set(known[-1].number + 1)
