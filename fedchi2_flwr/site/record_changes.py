"""How many records differ between two states of a site's data.

Records have no identity, so they are compared as multisets. Their order does not count, nor does
whether equal ones are written out or given with a count::

    before      after       difference
    f,no        m,yes       f,no    removed
    m,yes       f,yes       f,yes   added
    m,yes       m,yes       That is one record: it may have been corrected.

A change of spelling must not pass for a change of many records, or an export that writes 31.70 for
31.7 would hide one new patient. Nor may it pass for none, since a study can ask for exact
spellings. So cells are compared twice, as they are written and by what they mean, and the smaller
difference that is not zero counts.
"""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.reading import numbers
from fedchi2_flwr.reading.records import Records
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical

if TYPE_CHECKING:
    import polars as pl

# No column has this name, since a canonical name has no spaces at its ends.
_WEIGHT = " weight "
# A factor can leave rounding errors beyond these digits.
_SIGNIFICANT_DIGITS = 12


class Change(NamedTuple):
    """How many records are only in the later state, and how many only in the earlier."""

    added: int
    removed: int

    @property
    def size(self) -> int:
        """The fewest records that can have been added, removed or corrected."""
        return max(self)


class RecordComparison:
    """Two states of the records, ready to be compared in any of the `columns` that both have."""

    def __init__(self, old: Records, new: Records, columns: Collection[str]) -> None:
        import polars as pl

        names = list(dict.fromkeys(map(canonical, columns)))
        old_views = _views(old, names, sign=-1)
        new_views = _views(new, names, sign=1)
        self._views = [pl.concat(pair) for pair in zip(old_views, new_views, strict=True)]

    def change(self, columns: Collection[str], filled: bool = False) -> Change:
        """Compare the records in these columns: all, or those that have each of them `filled`."""
        import polars as pl

        names = list(dict.fromkeys(map(canonical, columns)))
        found = []
        for view in self._views:
            rows = view.filter(*(view[name] != "" for name in names)) if filled else view
            # Columns are given as Series, since Polars takes some names for patterns.
            keys = [rows[name] for name in names]
            net = rows.group_by(keys or pl.lit(0)).agg(pl.col(_WEIGHT).sum())[_WEIGHT].to_numpy()
            found.append(Change(int(net[net > 0].sum()), -int(net[net < 0].sum())))
        differences = [change for change in found if change.size]
        return min(differences, key=lambda change: change.size, default=Change(0, 0))

    def shared_by_groups(
        self, columns: Collection[str], old_groups: Counts, new_groups: Counts
    ) -> Iterator[dict[tuple[int, int], int]]:
        """Count the records that each old group has in common with each new one, if it has any.

        The groups are given for each row. There is one answer for each way of comparing cells.
        """
        import polars as pl

        names = dict.fromkeys(map(canonical, columns))
        for view in self._views:
            keys = {str(place): view[name] for place, name in enumerate(names)}
            rows = pl.DataFrame(keys | {"records": view[_WEIGHT].abs()})
            old = rows[: len(old_groups)].with_columns(old=pl.Series(old_groups))
            new = rows[len(old_groups) :].with_columns(new=pl.Series(new_groups))
            old = old.group_by(*keys, "old").agg(before=pl.col("records").sum())
            new = new.group_by(*keys, "new").agg(after=pl.col("records").sum())
            pairs = old.join(new, on=list(keys), nulls_equal=True).group_by("old", "new")
            shared = pairs.agg(pl.min_horizontal("before", "after").sum())
            yield {(one, other): count for one, other, count in shared.iter_rows() if count}

    def filled(self, column: str) -> tuple[int, int]:
        """Count the records that have a value in a column: before, and after."""
        by_meaning = self._views[-1]
        weights = by_meaning[_WEIGHT].filter(by_meaning[canonical(column)] != "").to_numpy()
        return -int(weights[weights < 0].sum()), int(weights[weights > 0].sum())


def changes(old: Records, new: Records, columns: Collection[str]) -> Change:
    """Compare two states of the records in some columns that both have."""
    return RecordComparison(old, new, columns).change(columns)


def _views(records: Records, names: list[str], sign: int) -> list["pl.DataFrame"]:
    """Return the cells as they are written, and by what they mean, with signed weights."""
    import polars as pl

    weights = {_WEIGHT: sign * records.weights}
    written = {name: records.column(name).text for name in names}
    meant = {name: _meanings(records, name) for name in names}
    return [pl.DataFrame(written | weights), pl.DataFrame(meant | weights)]


def _meanings(records: Records, name: str) -> "pl.Series":
    """Spell each cell so that one number, or one label, is spelt alike from any kind of file."""
    import polars as pl

    column = records.column(name)
    stored = column.stored
    cells = pl.DataFrame({"text": column.text}).with_columns(
        stored=pl.lit(None, pl.Float64) if stored is None else stored
    )
    distinct = cells.unique()
    # No decimal mark applies to a number that the file has stored as one.
    is_written = pl.col("stored").is_null()
    written = distinct.select(pl.when(is_written).then("text").otherwise(pl.lit("")))
    distinct = distinct.with_columns(
        label=numbers.tidied(distinct["text"]).str.to_lowercase(),
        parsed=_numbers_in(written.to_series(), numbers.NumberStyle.of(records, name)),
    )

    number = pl.coalesce("stored", "parsed") * column.notation.factor + 0.0
    label = pl.col("label")
    is_number = pl.col("parsed").is_not_null() | label.cast(float, strict=False).is_not_null()
    # A value label means its code too, and a date whatever its format makes of it.
    meaning = pl.concat_str(
        pl.when(number.is_null() | ~is_number).then(label),
        number.round_sig_figs(_SIGNIFICANT_DIGITS).cast(pl.String),
        pl.when(label != "").then(pl.lit(column.notation.date_format, pl.String)),
        separator=" ",
        ignore_nulls=True,
    )
    meanings = distinct.select("text", "stored", meaning=meaning)
    joined = cells.join(
        meanings, on=["text", "stored"], how="left", nulls_equal=True, maintain_order="left"
    )
    return joined["meaning"]


def _numbers_in(cells: "pl.Series", style: numbers.NumberStyle) -> "pl.Series":
    """Return the number in each cell, or null. A censored value, such as <5, is none."""
    import polars as pl

    try:
        read = numbers.written_numbers(cells, style)
    except InputError:
        # The decimal mark is unclear, so a study can use this column only as labels.
        return pl.repeat(None, len(cells), dtype=pl.Float64, eager=True)
    spelling = pl.when(pl.col("relation").is_null()).then("spelling")
    return read.select(spelling.cast(float, strict=False)).to_series()
