"""A site's data releases: the frozen copies of its allowed columns, from which it answers.

Theory of operation
-------------------
Two runs of one study can be subtracted. If the site's file gained a patient in between, the
difference is that patient's record. So a site answers from a copy, like a trial's locked database:

    the site has                       a study is answered from
    never answered, and no release     its file. If the records fit, they become the first release.
    a release                          the newest one, whatever has become of the file
    lost or damaged its newest one     nothing, until the operator makes another

Only the operator makes a further release: see `refreshing`. `round_data` is the node's side.
Where one log serves several data sets, each has releases of its own: see `data_sets`.

The releases are files in a folder beside the log, which only their owner can read. The newest is
the latest that either the folder or the log names. So deleting a file cannot bring back an earlier
release, nor make the site freeze its file anew as if it had never answered.
"""

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import msgspec

from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.journal import sync_folder
from fedchi2_flwr.reading import copy_file
from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.site import data_log
from fedchi2_flwr.site.data_file import DataFile, SourceStamp
from fedchi2_flwr.site.data_log import FIRST_DATA_SET, DataLog, LoggedReleases
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.text import joined, listing
from fedchi2_flwr.wire.messages import DATA_RELEASE_NAME

# In the place of a release's name: what an app last supplied, where that was not the release.
SUPPLIED = "supplied"
# An array of counts is seen as records with one column, their cell. Its name begins with this.
ARRAY_CELL = "(the site's own array of shape"
_SUFFIX = ".zip"
_DRAFT = ".draft-"
_PRIVATE_FOLDER = 0o700


class ReleaseGoneError(SiteError):
    """A data release has been deleted or damaged."""


class AboutRelease(msgspec.Struct, frozen=True):
    """What a release was made of.

    Attributes
    ----------
    name
        Its name, so that a file which is renamed does not pass for another release.
    allowed
        The canonical names of the columns that the policy allowed.
    source
        The file that was read. None for data that an app supplied, and once the release is old.
    file_date
        When that file had last changed, by `file_dates`.
    is_confirmed
        Whether the operator made the release, and not the node by itself.
    holder
        What stands for the node whose app supplied the data, where they had to wait for a refresh.
    """

    name: str
    allowed: tuple[str, ...]
    source: SourceStamp | None
    file_date: int = 0
    is_confirmed: bool = False
    holder: str = ""


class DataReleases:
    """The folder of one data set's releases.

    The first data set has the site's `folder`, and a later one the subfolder with its `number`.
    `data_log` returns what the site's log says now, and `log` writes an entry to it.
    """

    def __init__(
        self, folder: Path, number: int, data_log: Callable[[], DataLog], log: Callable[..., None]
    ) -> None:
        self.number = number
        self._data_log = data_log
        self.folder = folder
        self.log = log
        if number != FIRST_DATA_SET:
            self.folder = folder / str(number)
            self.log = partial(log, data_set=number)

    def logged(self) -> LoggedReleases:
        """Return what the site's log says of these releases now."""
        return self._data_log().of(self.number)

    def was_made_of(self, file: DataFile) -> bool:
        """Say whether the current release was made of the file at this path."""
        try:
            source = self.about(self.current() or "").source
        except ReleaseGoneError:
            return os.path.abspath(file.path) == self.logged().source
        return source is not None and file.is_at(source)

    def current(self) -> str | None:
        """Return the name of the release that the site answers from, or None if it has had none."""
        logged = self.logged()
        names = data_log.in_order({*logged.sizes, *logged.answered, *self.on_disk()})
        return names[-1] if names else None

    def next_name(self) -> str:
        """Return the name that a new release would get.

        The first keeps the name under which the site was first asked. Otherwise a later date would
        tell the analyst which site's records had not fitted that study.
        """
        if current := self.current():
            return data_log.name_after(current)
        return self.logged().promised or data_log.today()

    def behind(self, plan: str) -> list[str]:
        """Return the releases from which values were sent for a plan's digest, oldest first."""
        return data_log.in_order(self.logged().plans.get(plan, ()))

    def answered(self) -> dict[str, frozenset[frozenset[str]]]:
        """Return, for each release that has sent values, each set of columns that they were of.

        A release of which the log may have lost an entry is taken to have answered on all.
        """
        logged = self.logged()
        answered = {name: set(column_sets) for name, column_sets in logged.answered.items()}
        for name in {*self.on_disk(), *logged.sizes} - logged.fully_logged:
            column_sets = answered.setdefault(name, set())
            with suppress(ReleaseGoneError):
                column_sets.add(frozenset(self.copy(name).columns))
        return {name: frozenset(column_sets) for name, column_sets in answered.items()}

    def on_disk(self) -> list[str]:
        """Return the releases whose files are there, oldest first."""
        try:
            stems = [path.stem for path in self.folder.iterdir() if path.suffix == _SUFFIX]
        except FileNotFoundError:
            return []
        except OSError as error:
            reason = "the site cannot read its data release"
            raise SiteError(reason, f"cannot read {self.folder}: {error.strerror}") from None
        return data_log.in_order(stem for stem in stems if re.fullmatch(DATA_RELEASE_NAME, stem))

    def path(self, name: str) -> Path:
        """Return the file of a release."""
        return self.folder / f"{name}{_SUFFIX}"

    def about(self, name: str) -> AboutRelease:
        """Return what a release was made of, or raise ReleaseGoneError."""
        with self._opened(name) as file:
            return _about(file, name)

    def copy(self, name: str, columns: Collection[str] | None = None) -> FrozenCopy:
        """Return these columns of a release, or all. Raise ReleaseGoneError if it is gone."""
        with self._opened(name) as file:
            _about(file, name)
            return copy_file.read(file, columns)

    def read(self, name: str, wanted: Wanted) -> Records:
        """Return a release's records for a study, as reading the file would have given them."""
        self.check_columns(name, wanted.names or ())
        return self.copy(name, wanted.names).select(wanted)

    def check_columns(self, name: str, columns: Collection[str]) -> None:
        """Refuse columns that the policy did not allow yet when a release was made."""
        allowed = self.about(name).allowed
        if later := [column for column in columns if canonical(column) not in allowed]:
            raise SiteError(
                f"the site's data release {name} was made before its policy allowed "
                f"{listing(later)}. Its operator must run `fedchi2 site refresh`"
            )

    def notice_of_change(self, name: str, file: DataFile) -> str | None:
        """Return a sentence for the operator, if the source is not what a release was made of."""
        changed = file.changed_since(self.about(name).source)
        if not changed:
            return None
        return (
            f"Changed since data release {name}: {joined(changed)}. Studies are still answered "
            "from that release. To use the changes, run `fedchi2 site refresh`."
        )

    def add(self, copy: FrozenCopy, about: AboutRelease) -> None:
        """Make a copy the newest release. The caller holds the log's lock."""
        self.write(copy, about)
        held = {"holder": about.holder} if about.holder else {}
        self.log(
            data_log.FROZEN,
            data_release=about.name,
            records=int(copy.records.weights.sum()),
            columns=copy.columns,
            source=about.source.data.path if about.source else "",
            **held,
        )

    def write(self, copy: FrozenCopy, about: AboutRelease) -> None:
        """Put a file in place in one step. The caller holds the log's lock."""
        try:
            if self.number != FIRST_DATA_SET:
                self.folder.parent.mkdir(_PRIVATE_FOLDER, exist_ok=True)
            self.folder.mkdir(_PRIVATE_FOLDER, exist_ok=True)
            # A power cut can leave a draft, and with it records that nobody knows to be there.
            for left_over in self.folder.glob(f"{_DRAFT}*"):
                left_over.unlink()
            with _replacing(self.path(about.name)) as file:
                copy_file.write(file, copy, msgspec.json.encode(about))
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {error.strerror}") from None
        sync_folder(self.folder)
        sync_folder(self.folder.parent)

    def cut_down_earlier(self) -> None:
        """Keep of each earlier release only the columns that it answered on, for comparisons."""
        column_sets = self.answered()
        for name in self.on_disk()[:-1]:
            if name not in column_sets:
                self.path(name).unlink()
                continue
            answered = frozenset().union(*column_sets[name])
            with suppress(ReleaseGoneError):
                kept = AboutRelease(name, tuple(sorted(answered)), source=None)
                if self.about(name) != kept:
                    self.write(self.copy(name, answered).only(answered), kept)

    @contextmanager
    def _opened(self, name: str) -> Iterator[IO[bytes]]:
        path = self.path(name)
        try:
            with path.open("rb") as file:
                yield file
        except (OSError, *copy_file.DAMAGE) as error:
            problem = "is damaged, or was written by a later version"
            if isinstance(error, FileNotFoundError | PermissionError):
                problem = f"cannot be read ({error.strerror})"
            raise ReleaseGoneError(
                "the site's data release is missing or damaged; its log says what to do",
                f"{path} {problem}. Put back a copy of it, or run `fedchi2 site refresh`",
            ) from None


def _about(file: IO[bytes], name: str) -> AboutRelease:
    about = msgspec.json.decode(copy_file.read_about(file), type=AboutRelease)
    if about.name != name:
        raise ValueError("the file holds another release")
    return about


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that only its owner can read, and that takes the path once it is on disk."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=_DRAFT)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
