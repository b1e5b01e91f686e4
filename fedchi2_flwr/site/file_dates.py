"""When a site's records last changed, as far as the dates of its files tell.

Earlier versions kept nothing of the file behind an answer, not even its number of records. So after
an upgrade the date is all there is to go by.

A file changes when it is written, and when another is moved to its place. That one can bring an old
date along, but the system also notes when it arrived, as its last change of status. Copying or
restoring a whole folder alters that time too. The site's key tells the two apart, since nobody
replaces it along with an export:

    the file was put in place                       so it dates from
    alone                                           then
    with a copy of the key, within ten minutes      when it was last written
"""

import os
from collections.abc import Iterable

_SAME_COPY_SECONDS = 600
# Writing a file changes its status too, and can take a moment.
_WRITING_SECONDS = 1


def latest(paths: Iterable[str], key: str) -> int:
    """Return when the last of some files changed, in whole seconds as logs and approvals have it.

    `key` is a lasting file of the site's own folder.
    """
    key_written, key_placed = _written_and_placed(key)
    is_key_a_copy = key_placed - key_written > _WRITING_SECONDS
    dates = [0]
    for path in paths:
        written, placed = _written_and_placed(path)
        dates.append(written)
        if not (is_key_a_copy and abs(placed - key_placed) <= _SAME_COPY_SECONDS):
            dates.append(placed)
    return max(dates)


def _written_and_placed(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
        # A link can be turned to an older file.
        link = os.lstat(path)
    except (OSError, ValueError):
        # A file that is not there gives no answer, and reading it says why.
        return 0, 0
    return int(status.st_mtime), int(max(status.st_ctime, link.st_ctime))
