"""Records in memory: each distinct combination of values, and how often it occurs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.text import suggestion

Tally = Mapping[tuple[str, ...], int]


@dataclass(frozen=True)
class Wanted:
    """The columns to read: all if `names` is None. Only `unbounded` ones may have many values."""

    names: Sequence[str] | None = None
    unbounded: Collection[str] = ()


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
        raise SiteError(
            f"the site's data have no column {name!r}",
            f"{origin} has no column {name!r}. {suggestion(name, filter(None, header))}",
        )
    if len(places) > 1:
        raise SiteError(
            f"the site's data have several columns named {name!r}",
            f"{origin} has {len(places)} columns named {name!r}; rename all but one",
        )
    return places[0]


def unreadable(origin: str, problem: str) -> SiteError:
    return SiteError(
        "the site's file could not be read; `fedchi2 check` at the site says why",
        f"{origin}: {problem}",
    )
