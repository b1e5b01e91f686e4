"""Records in memory: the cells of each column, and how many records each row stands for.

A row of a file is a row here, with the weight 1. In a file of counts, the weight is the row's
count. `column_cells` shows how a column is held.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.reading.column_cells import Cells, ListedCells, by_first_row
from fedchi2_flwr.reading.conversion import cells_of
from fedchi2_flwr.reading.notation import Notation
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.data_issues import DataIssue
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.text import suggestion

if TYPE_CHECKING:
    import polars as pl

# Such as year(admitted) or weight / height. A column may have such a name too.
_LIKE_A_FORMULA = re.compile(r"\w\(.*\)|\w [-+*/]+ \w")


@dataclass(frozen=True)
class Wanted:
    """The columns that a study needs from a source.

    Attributes
    ----------
    names
        The columns to read, or None for all.
    unbounded
        The columns that may have any number of different values, such as numbers and free text.
    own_columns
        None in a simulation. At a deployed site, the names from the site's policy, or () if it has
        none. There these find the header, since `names` must not steer how the file is read.
    chooses_columns
        Whether the study takes whichever columns it can test. A column with too many values is
        then skipped, and not refused.
    skipped_columns
        The columns that have been skipped for that reason.
    for_any_study
        Whether the columns are read for a `frozen_copy`. The checks that depend on a study's own
        columns are then left to that.
    in_choices
        The columns of formulas with an `if`. A source that lacks one is told that it may be empty.
    """

    names: Sequence[str] | None = None
    unbounded: Collection[str] = ()
    own_columns: tuple[str, ...] | None = None
    chooses_columns: bool = False
    skipped_columns: tuple[str, ...] = ()
    for_any_study: bool = False
    in_choices: tuple[str, ...] = ()

    @property
    def at_site(self) -> bool:
        """Whether a deployed site reads, and so must keep its records from the analyst."""
        return self.own_columns is not None


@dataclass(frozen=True, eq=False)
class Column:
    """One column of the records.

    Use `text` and `stored` for numbers and dates. `values` makes a Python string of each distinct
    value, and is for labels.

    Attributes
    ----------
    name
        The column's name, after the site's mapping.
    cells
        What the column holds.
    order
        The categories in their order, if the source stores the column as an ordered category.
    notation
        How its numbers or dates are written, if the site's mapping says so.
    """

    name: str
    cells: Cells = field(repr=False)
    order: tuple[str, ...] = field(default=(), repr=False)
    notation: Notation = field(default_factory=Notation)

    @classmethod
    def of(cls, name: str, cells: Iterable[object]) -> Self:
        """Make a column of a list, a NumPy array, or a pandas or Polars Series."""
        return cls(name, cells_of(cells))

    @property
    def text(self) -> "pl.Series":
        """Each row's cell as the source spells it, or "" if it is empty. A stored date is ISO."""
        return self.cells.text

    @property
    def stored(self) -> "pl.Series | None":
        """Each row's number as a Float64 where the source stored one, and null elsewhere.

        A labelled code is such a number. This is None for a column of nothing but text.
        """
        return self.cells.stored

    @property
    def is_stored_numbers(self) -> bool:
        """Whether the column's type is numeric and has no labels, so that `text` adds nothing."""
        return self.cells.is_stored_numbers

    @property
    def values(self) -> Sequence[str]:
        """The distinct values, in the order in which the source first has them.

        A stored number is a `values.StoredNumber`, and a labelled code a `values.LabelledCode`.
        """
        return self.cells.values

    @property
    def codes(self) -> Counts:
        """For each row, the position of its value in `values`."""
        return self.cells.codes

    def where(self, holds: Callable[[str], bool]) -> NDArray[np.bool_]:
        """Say of each row whether `holds` is true of its value."""
        return np.array(list(map(holds, self.values)), bool)[self.codes]

    def take(self, rows: Counts) -> "Column":
        """Keep these rows, and only the values that occur in them."""
        return Column(self.name, self.cells.take(rows), self.order, self.notation)

    def recoded(self, values: Iterable[str]) -> "Column":
        """Replace each value by its counterpart in `values`. Those that become equal become one."""
        return replace(self, cells=ListedCells.merging(values, self.codes), order=())


class TotalLabel(NamedTuple):
    """A label in a file of counts whose rows seem to be the totals of other rows."""

    column: str
    label: str
    is_sure: bool


class ShapeSign(NamedTuple):
    """A column that looks like counts, or like the ids of people who have several rows.

    The sign applies to a study that does not use that `column`, uses all of `all_of` and none of
    `none_of`, and uses one of `one_of` if there are any.
    """

    kind: Literal["counts", "maybe-counts", "repeated-ids"]
    column: str
    all_of: tuple[str, ...] = ()
    one_of: tuple[str, ...] = ()
    none_of: tuple[str, ...] = ()

    def applies_to(self, names: Collection[str]) -> bool:
        """Say whether the sign concerns a study of these columns."""
        used = set(map(canonical, names))
        if not used.isdisjoint(map(canonical, (self.column, *self.none_of))):
            return False
        if self.one_of and used.isdisjoint(map(canonical, self.one_of)):
            return False
        return used.issuperset(map(canonical, self.all_of))


@dataclass(frozen=True, eq=False)
class Records:
    """One site's records in the wanted columns, with what was noticed while reading them.

    Attributes
    ----------
    origin
        What messages call the source, such as its path.
    columns
        The wanted columns.
    weights
        How many records each row stands for.
    decimal
        The decimal mark, if the operator named it.
    point_is_decimal
        Whether the format makes it likely that 1.234 is a decimal, and not a thousand.
    notes
        How the file was read, for the operator.
    at_site
        Whether a deployed site holds the records, and not a simulation.
    unasked_columns
        Columns that nobody wanted, read only to find rows of totals.
    issues
        The data issues that were found without knowing the study's variables.
    confirmed
        The checks that the operator has settled with `--confirm`.
    totals
        The labels that seem to mark rows of totals. Whether they matter depends on the study.
    skipped_columns
        The columns that were not read because they have too many values.
    is_tallied
        Whether rows that the source has several times are held once, with their number as weight.
    public_classes
        If the one column has the classes of a model, the labels that are known without seeing any
        record, such as a `ClassLabel`'s names. It is empty for all other records.
    signs
        If they were read for any study, the signs of a misread file that concern only some.
    """

    origin: str
    columns: Sequence[Column]
    weights: Counts = field(repr=False)
    decimal: str | None = None
    point_is_decimal: bool = True
    notes: tuple[str, ...] = ()
    at_site: bool = False
    unasked_columns: Sequence[Column] = ()
    issues: tuple[DataIssue, ...] = ()
    confirmed: tuple[str, ...] = ()
    totals: Sequence[TotalLabel] = field(default=(), repr=False)
    skipped_columns: tuple[str, ...] = ()
    is_tallied: bool = False
    public_classes: frozenset[str] = field(default=frozenset(), repr=False)
    signs: tuple[ShapeSign, ...] = field(default=(), repr=False)

    @property
    def holds_classes(self) -> bool:
        """Whether the records came from `class_labels`."""
        return bool(self.public_classes)

    @property
    def all_columns(self) -> tuple[Column, ...]:
        """Every column that was read, wanted or not."""
        return (*self.columns, *self.unasked_columns)

    def column(self, name: str) -> Column:
        """Return the wanted column of this name, or raise RecordsError."""
        if name not in self._located:
            self._located[name] = self.columns[self._names.locate(name)]
        return self._located[name]

    def confirms_codes(self, name: str) -> bool:
        """Say whether the operator has confirmed that this column's odd values are no codes."""
        entries = (entry.partition(":") for entry in self.confirmed)
        columns = {canonical(column) for issue, _, column in entries if issue == "missing-codes"}
        # Messages quote the name for a shell, and outside one the quotes stay.
        return not columns.isdisjoint({"", canonical(name), canonical(repr(name))})

    def take(self, rows: Counts, weights: Counts) -> "Records":
        """Keep these rows, with new weights."""
        return replace(
            self,
            columns=[column.take(rows) for column in self.columns],
            unasked_columns=[column.take(rows) for column in self.unasked_columns],
            weights=weights,
        )

    def where(self, keep: NDArray[np.bool_]) -> "Records":
        """Keep the rows for which `keep` is true, with their weights."""
        rows = np.flatnonzero(keep)
        return self.take(rows, self.weights[rows])

    def tallied(self) -> "Records":
        """Merge equal rows into the first of them, which gets the sum of their weights."""
        if self.is_tallied:
            return self
        first_rows, groups = by_first_row(np.zeros_like(self.weights))
        for column in self.all_columns:
            first_rows, groups = by_first_row(groups * len(self.weights) + column.codes)
        weights = np.zeros(len(first_rows), np.int64)
        np.add.at(weights, groups, self.weights)
        return replace(self.take(first_rows, weights), is_tallied=True)

    def with_issues(self, issues: Iterable[DataIssue]) -> "Records":
        """Add data issues to those found so far."""
        return replace(self, issues=(*self.issues, *issues))

    @cached_property
    def _located(self) -> dict[str, Column]:
        return {}

    @cached_property
    def _names(self) -> "Names":
        return Names([column.name for column in self.columns], self.origin)


class Names:
    """Finds a column in a header by its name.

    Case and stray spaces are ignored, unless that makes two names match.
    """

    def __init__(self, cells: Sequence[str], origin: str) -> None:
        self._cells = cells
        self._origin = origin
        self._indices: dict[str, list[int]] = {}
        for index, cell in enumerate(cells):
            if name := canonical(cell):
                self._indices.setdefault(name, []).append(index)

    def __contains__(self, name: str) -> bool:
        return canonical(name) in self._indices

    def locate(self, name: str) -> int:
        """Return the column's index. Raise RecordsError unless exactly one has this name."""
        matches = self._indices.get(canonical(name), [])
        if len(matches) > 1:
            exact = [index for index in matches if self._cells[index].strip() == name]
            matches = exact or matches
        if len(matches) == 1:
            return matches[0]
        if matches:
            problem = f"has {len(matches)} columns named {name!r}; rename all but one"
        else:
            problem = f"has no column {name!r}. {suggestion(name, filter(None, self._cells))}"
            if _LIKE_A_FORMULA.search(name):
                problem += " If this is a formula, define a variable with it, and use that name."
        raise RecordsError(Fault.NO_COLUMN, f"{self._origin} {problem}", name)


def unreadable(origin: str, problem: str, fault: Fault = Fault.UNREADABLE) -> RecordsError:
    """Make the error for a source that is refused. Only `fault` may leave the site."""
    return RecordsError(fault, f"{origin}: {problem}")
