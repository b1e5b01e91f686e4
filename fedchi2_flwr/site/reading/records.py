"""Records in memory: each distinct combination of values, and how often it occurs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.text import suggestion

Tally = Mapping[tuple[str, ...], int]


@dataclass(frozen=True)
class Wanted:
    """The columns to read: all if `names` is None. Only `unbounded` ones may have many values.

    At a real site the names must not steer how the file is read. There `own_columns` holds the
    names from the site's policy, if any, and is not None.
    """

    names: Sequence[str] | None = None
    unbounded: Collection[str] = ()
    own_columns: tuple[str, ...] | None = None


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: Sequence[str] = field(repr=False)
    codes: Counts = field(repr=False)


@dataclass(frozen=True, eq=False)
class Records:
    """`decimal` is the mark, if the operator gave it. `notes` say how the file was read."""

    origin: str
    columns: Sequence[Column]
    weights: Counts = field(repr=False)
    decimal: str | None = None
    point_is_decimal: bool = True
    notes: tuple[str, ...] = ()
    at_site: bool = False

    @classmethod
    def from_tally(cls, origin: str, names: Sequence[str], tally: Tally) -> "Records":
        columns = []
        for place, name in enumerate(names):
            index: dict[str, int] = {}
            codes = [index.setdefault(row[place], len(index)) for row in tally]
            columns.append(Column(name, list(index), np.array(codes, np.int64)))
        return cls(origin, columns, np.array(list(tally.values()), np.int64))

    def column(self, name: str) -> Column:
        return self.columns[locate([c.name for c in self.columns], name, self.origin)]

    def take(self, rows: Counts, weights: Counts) -> "Records":
        columns = []
        for column in self.columns:
            used, codes = np.unique(column.codes[rows], return_inverse=True)
            columns.append(Column(column.name, [column.values[i] for i in used], codes))
        return replace(self, columns=columns, weights=weights)


def locate(header: Sequence[str], name: str, origin: str) -> int:
    """Find a column, ignoring case and stray spaces unless that makes two of them match."""
    places = [place for place, cell in enumerate(header) if canonical(cell) == canonical(name)]
    if len(places) > 1:
        places = [place for place in places if header[place].strip() == name] or places
    if not places:
        raise RecordsError(
            Fault.NO_COLUMN,
            f"{origin} has no column {name!r}. {suggestion(name, filter(None, header))}",
            name,
        )
    if len(places) > 1:
        raise RecordsError(
            Fault.NO_COLUMN,
            f"{origin} has {len(places)} columns named {name!r}; rename all but one",
            name,
        )
    return places[0]


def unreadable(origin: str, problem: str) -> RecordsError:
    return RecordsError(Fault.UNREADABLE, f"{origin}: {problem}")
