"""The virtual clients of a command or a Flower simulation: their records, and which of them fail.

An `Origin` makes clients in one of three ways: one from each of several files, one from each value
of a site column, or any number by dealing one file or the demo data at random. Each client's
process works out its own part from the origin alone, so everything here is seeded.
"""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.reading.layout import ParsedColumns
from fedchi2_flwr.reading.reader import read
from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.simulation import demo_data, local_files, partition
from fedchi2_flwr.simulation.metering import uncharged
from fedchi2_flwr.simulation.shared_mark import refuse_doubtful_mark
from fedchi2_flwr.site.counting import RecordSource
from fedchi2_flwr.study.origin import Origin, reading_of
from fedchi2_flwr.study.own_settings import LocalSource

# Where a client can vanish: before its last upload, or at one kind of message.
LAST_UPLOAD = "last-upload"
UNMASKING = "Unmask"
STAGES = ("Setup", "Peers", "Collect", UNMASKING)

# Added to the partition's seed, so that who fails is independent of who gets which records.
_FAILURES_STREAM = 1


def source(origin: Origin, client: int, clients: int) -> RecordSource:
    """Return what one client answers from. Nothing is read until it is asked."""

    def load(wanted: Wanted) -> Records:
        # The first client to ask reads and deals the records of all.
        with uncharged():
            return records(origin, wanted, client, clients)

    return RecordSource(load)


def records(origin: Origin, wanted: Wanted, client: int, clients: int) -> Records:
    """Return the records of the client with this index, out of so many `clients`."""
    if origin.site_column:
        parts = _split_by_column(origin, wanted, origin.site_column, _file_version(origin, 0))
    elif origin.is_pooled:
        parts = _dealt_at_random(origin, wanted, clients, _file_version(origin, 0))
    else:
        _check_count(len(origin.data), clients)
        return whole_file(origin, client, wanted)
    _check_count(len(parts), clients)
    return parts[client]


def pooled(origin: Origin, wanted: Wanted) -> Records:
    """Return all records of an origin with a single source, before they go to the clients."""
    return whole_file(origin, 0, wanted)


def whole_file(origin: Origin, index: int, wanted: Wanted) -> Records:
    """Return all of the origin's file with this index, or all of the demo data."""
    if origin.data == "demo":
        return demo_data.records(wanted.names or demo_data.columns())
    return _read_file(origin, index, wanted, _file_version(origin, index))


def sources(origin: Origin) -> list[LocalSource]:
    """Return the origin's files, as settings can name them."""
    return [LocalSource(path) for path in origin.paths]


def check_decimal_mark(origin: Origin, wanted: Wanted) -> None:
    """Refuse a decimal mark for all files that may suit only some of them."""
    if mark := origin.reading.decimal:
        sites = [whole_file(origin, index, wanted) for index in range(len(origin.paths))]
        refuse_doubtful_mark(mark, sites, sources(origin), origin.files)


def natural_count(origin: Origin) -> int | None:
    """Return how many clients the data call for, if they settle that."""
    if origin.site_column:
        version = _file_version(origin, 0)
        return len(_split_by_column(origin, Wanted(()), origin.site_column, version))
    if origin.is_pooled or origin.data == "sites":
        return None
    return len(origin.data)


def names(origin: Origin) -> tuple[str, ...]:
    """Return the sites' names, if the data give them any."""
    if origin.site_column:
        all_records = pooled(origin, Wanted((origin.site_column,)))
        return tuple(partition.by_column(all_records, origin.site_column))
    return () if origin.is_pooled else names_from_files(origin.data)


def names_from_files(held: Sequence[object]) -> tuple[str, ...]:
    """Name sites after their files or their folders. Return () if neither tells them apart.

    >>> names_from_files(["north.csv", "south.csv.gz"])
    ('north', 'south')
    >>> names_from_files(["north/export.csv", "south/export.csv"])
    ('north', 'south')
    """
    paths = [Path(source) for source in held if isinstance(source, str | os.PathLike)]
    stems = tuple(path.name.partition(".")[0] for path in paths)
    file_names = tuple(path.name for path in paths)
    folders = tuple(path.parent.name for path in paths)
    for candidates in (stems, file_names, folders):
        if len(set(candidates) - {""}) == len(held):
            return candidates
    return ()


def leaving(origin: Origin, clients: int) -> dict[int, str]:
    """Return the stage at which each failing client vanishes.

    The share `origin.dropout` leaves before the last upload, and `origin.flaky` at a random stage.
    """
    rng = np.random.default_rng([origin.partition_seed, _FAILURES_STREAM])
    order = rng.permutation(clients).tolist()
    dropouts = round(origin.dropout * clients)
    flaky = round(origin.flaky * clients)
    stages = dict.fromkeys(order[:dropouts], LAST_UPLOAD)
    for client in order[dropouts : dropouts + flaky]:
        stages[client] = str(rng.choice(STAGES))
    return stages


def _check_count(sites: int, clients: int) -> None:
    if sites != clients:
        raise SiteError(f"the data make {sites} sites; pass num-supernodes={sites} to Flower")


def _file_version(origin: Origin, index: int) -> int:
    """Tell a file's versions apart in the caches, which a Ray actor keeps between messages."""
    if origin.data == "demo":
        return 0
    path = Path(origin.data[index])
    return path.stat().st_mtime_ns if path.is_file() else 0


@lru_cache(maxsize=1024)
def _read_file(origin: Origin, index: int, wanted: Wanted, version: int) -> Records:
    reading = reading_of(index, origin.reading, origin.files)
    parsed = _parsed_columns(origin, index, version)
    with local_files.advice_for_one(sources(origin), index):
        return read(origin.paths[index], wanted, reading, parsed=parsed)


@lru_cache(maxsize=1024)
def _parsed_columns(_origin: Origin, _index: int, _version: int) -> ParsedColumns:
    """Return the one place in which the readings of a file share its parsed columns."""
    return {}


@lru_cache(maxsize=2)
def _split_by_column(origin: Origin, wanted: Wanted, column: str, _version: int) -> list[Records]:
    columns = None if wanted.names is None else (*wanted.names, column)
    all_records = pooled(origin, Wanted(columns, wanted.unbounded))
    return list(partition.by_column(all_records, column).values())


@lru_cache(maxsize=2)
def _dealt_at_random(origin: Origin, wanted: Wanted, clients: int, _version: int) -> list[Records]:
    return partition.at_random(pooled(origin, wanted), clients, origin.skew, origin.partition_seed)
