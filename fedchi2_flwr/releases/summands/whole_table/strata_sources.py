"""The sums over strata that the stratified test needs, from either of two sources.

If the sites are strata, each site knows its own strata whole, and adds their terms to a sum: that
is `AtSites`. Otherwise a stratum is pooled over the sites, and nobody knows it. The sites then
upload its cells once, and the keepers work out the same terms under seal: that is `UnderSeal`.

A stratum is *informative* if it has records in two rows and two columns. The others add nothing.
A 2×2 stratum has the cells [[a, b], [c, d]], and n records. `stats.mantel_haenszel` has the
formulas.
"""

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import override

from fedchi2_flwr.releases.summands.coins import Coins, Tossed
from fedchi2_flwr.releases.summands.hidden_counts import HiddenCounts
from fedchi2_flwr.releases.summands.whole_table.crude_table import MOST_RECORDS, Totals, counts_part
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, stack
from fedchi2_flwr.stats import mantel_haenszel, sparse_strata
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block, SiteCounts, Table

# Formulas that only add and multiply serve both sources.
Numbers = TypeVar("Numbers", Sealed, NDArray[Any])

# The rank of V is found from its eigenvalues, so those that are 0 must be so to many digits.
_COVARIANCE_BITS = 160
_FINE = 2.0**-80
# A site cuts its terms of homogeneity off here. Only strata that are too sparse get so far.
_MOST_TERM = 2.0**60
# Under seal, the fitted cells are divided by ψ - 1. Tarone's correction makes up for the shift.
_LEAST_RATIO = 1 + 2.0**-10

_as_fractions = np.frompyfunc(Fraction, 2, 1)


class Census(NamedTuple):
    """What the first stage checks."""

    crude: Sealed
    # The table of the records that are in no stratum, and so not in the crude table.
    lacking: Sealed
    # The sum of the informative strata, and their number.
    informative: Sealed
    strata: Sealed
    # If sites are strata: the sum of each site's informative records, counted up to k.
    capped_records: Sealed | None
    # Beside a Table 1: its `HiddenCounts`, and the coins' heads for each row and then each column.
    hidden: Sealed | None = None
    heads: Sealed | None = None


class Moments(NamedTuple):
    """d and V, with an entry for each cell whose row and column have records."""

    deviations: Sealed
    covariance: Sealed


class OddsSums(NamedTuple):
    """The sums for the odds ratio of a 2×2 table. Each has the main diagonal first."""

    # R = Σ ad/n and S = Σ bc/n.
    products: Sealed
    # A 2×2 array. Its rows weigh the terms of R and S by (a + d)/n and by (b + c)/n.
    weighted: Sealed
    # For each cell, its records in the strata where the opposite cell has some too.
    paired: Sealed


class HomogeneitySums(NamedTuple):
    """The fields of `mantel_haenszel.OddsTerms` with these names, at an opened odds ratio."""

    squares: Sealed
    deviation: Sealed
    variance: Sealed
    sparseness: Sealed


class StrataSource:
    """The strata of one table. A program calls the methods in the order in which they stand here.

    Tables share their sums and stages, so `label` sets this one's parts and registers apart.
    """

    def __init__(
        self, label: str, table: Table, block: Block, min_cell: int, hidden: HiddenCounts | None
    ) -> None:
        self.hidden = hidden
        self.label = label
        self.block = block
        self.min_cell = min_cell
        self._table = table

    def census(self, stage: Stage) -> Program[Census]:
        """Take the first sum. `stage` is the one that will follow it."""
        raise NotImplementedError

    def check_strata(self, stage: Stage, n: int) -> Check:
        """Check that no informative stratum has a small count, in a table of `n` records."""
        raise NotImplementedError

    def sums(
        self, stage: Stage, marginals: Totals, with_odds: bool
    ) -> Program[tuple[Moments, OddsSums | None]]:
        """Return the sums for the answer, given the opened marginals. `stage` will use them."""
        raise NotImplementedError

    def homogeneity_sums(self, ratio: float, least_variance: float) -> Program[HomogeneitySums]:
        """Return the sums at this odds ratio.

        They need not be right if a stratum's fitted variance is below `least_variance`, but the
        sparseness is then at least a fifth of the reciprocal of that.
        """
        raise NotImplementedError

    def _sum(
        self, parts: Mapping[str, Part], terms: Callable[[Counts], Mapping[str, ArrayLike]]
    ) -> Program[dict[str, Sealed]]:
        """Ask each site for the `terms` of its own stack of strata, and return their totals.

        A part named "lacking" takes the site's records that are in no stratum. That is the first
        sum, which beside a Table 1 also has the last two fields of a `Census`.
        """
        hidden = self.hidden if "lacking" in parts else None
        if hidden:
            heads = counts_part(self.block.rows + self.block.columns)
            parts = {**parts, "hidden": hidden.part, "heads": heads}

        def labelled(site: SiteCounts) -> dict[str, ArrayLike]:
            (own,) = site.stacks([self._table])
            found = dict(terms(own))
            if "lacking" in parts:
                found["lacking"] = site.lacking_a_stratum(self._table)
            if hidden:
                found["hidden"] = hidden.terms(site)
                found["heads"] = _heads(Coins(hidden.sites), own, site.secret)
            return {self.label + name: values for name, values in found.items()}

        totals = Sum({self.label + name: part for name, part in parts.items()}, labelled)
        yield totals
        return {name: totals[self.label + name] for name in parts}


class AtSites(StrataSource):
    """Strata that each lie within one site. Every step takes a sum."""

    @override
    def census(self, stage: Stage) -> Program[Census]:
        def terms(own: Counts) -> dict[str, ArrayLike]:
            informative = _informative(own)
            return {
                "crude": own.sum(axis=0),
                "informative": informative.sum(axis=0),
                "strata": len(informative),
                "capped_records": min(informative.sum(), self.min_cell),
                "small counts": ((informative > 0) & (informative < self.min_cell)).sum(),
            }

        table = counts_part(self.block.rows, self.block.columns)
        count = counts_part()
        parts = {"crude": table, "informative": table, "strata": count, "capped_records": count}
        totals = yield from self._sum(parts | {"lacking": table, "small counts": count}, terms)
        self._small_counts = totals.pop("small counts")
        return Census(**totals)

    @override
    def check_strata(self, stage: Stage, n: int) -> Check:
        return stage.check(self._small_counts, -0.5, 0.5)

    @override
    def sums(
        self, stage: Stage, marginals: Totals, with_odds: bool
    ) -> Program[tuple[Moments, OddsSums | None]]:
        rows, columns, _ = marginals
        self._filled = rows > 0, columns > 0
        cells = int(np.count_nonzero(rows) * np.count_nonzero(columns))
        parts = {"deviations": _reals(cells), "covariance": _reals(cells, cells)}
        if with_odds:
            parts |= {"products": _reals(2), "weighted": _reals(2, 2), "paired": counts_part(2, 2)}

        def terms(own: Counts) -> dict[str, ArrayLike]:
            strata = self._tested(own)
            return _own_moments(strata) | (_own_odds(strata) if with_odds else {})

        totals = yield from self._sum(parts, terms)
        moments = Moments(totals.pop("deviations"), totals.pop("covariance"))
        return moments, OddsSums(**totals) if with_odds else None

    @override
    def homogeneity_sums(self, ratio: float, least_variance: float) -> Program[HomogeneitySums]:
        def terms(own: Counts) -> dict[str, ArrayLike]:
            with np.errstate(all="ignore"):
                found = mantel_haenszel.odds_terms(self._tested(own), ratio)
            # A term that has lost all its digits must rule the test out, and not stop the run.
            values = np.array([getattr(found, name) for name in HomogeneitySums._fields])
            if not (np.abs(values) < _MOST_TERM).all():
                values = np.array([0, 0, 0, _MOST_TERM])
            return dict(zip(HomogeneitySums._fields, values, strict=True))

        part = Part((), limit=_MOST_TERM, resolution=2.0**-60)
        parts = dict.fromkeys(HomogeneitySums._fields, part)
        return HomogeneitySums(**(yield from self._sum(parts, terms)))

    def _tested(self, own: Counts) -> Counts:
        return _informative(_without_empty_levels(own, *self._filled))


class UnderSeal(StrataSource):
    """Strata that are pooled over the sites. There is one sum, of their cells."""

    @override
    def census(self, stage: Stage) -> Program[Census]:
        parts = {"cells": counts_part(*self.block), "lacking": counts_part(*self.block[1:])}
        totals = yield from self._sum(parts, lambda own: {"cells": own})
        cells = totals["cells"]
        n = cells.sum(axis=(1, 2))
        # n² - Σ total² counts the pairs of records that lie in different rows, or columns.
        sides = cells.sum(axis=2), cells.sum(axis=1)
        pairs = stack([n * n - (totals * totals).sum(axis=1) for totals in sides])
        varies = routines.at_least(pairs, 1, MOST_RECORDS**2, tolerance=0.5)
        is_informative = varies[0] * varies[1]
        self._is_informative = stage.keep(self.label + "is informative", is_informative)
        # From here on, the other strata are empty.
        informative = is_informative[:, None, None] * cells
        self._cells = stage.keep(self.label + "informative", informative)
        return Census(
            crude=cells.sum(axis=0),
            lacking=totals["lacking"],
            informative=informative.sum(axis=0),
            strata=is_informative.sum(),
            capped_records=None,
            hidden=totals.get("hidden"),
            heads=totals.get("heads"),
        )

    @override
    def check_strata(self, stage: Stage, n: int) -> Check:
        return routines.check_not_small(stage, self._cells, self.min_cell, n)

    @override
    def sums(
        self, stage: Stage, marginals: Totals, with_odds: bool
    ) -> Program[tuple[Moments, OddsSums | None]]:
        yield from ()  # It takes no sum.
        self._records = marginals.most_records
        rows, columns, _ = marginals
        cells = self._cells = _without_empty_levels(self._cells, rows > 0, columns > 0)
        n = cells.sum(axis=(1, 2))
        # An empty stratum gets reciprocals that mean nothing, and multiply only zeros.
        per_record = routines.reciprocal(n, 1, self._records)
        per_other = routines.reciprocal(n - self._is_informative, 1, self._records)
        row_totals = cells.sum(axis=2)
        column_totals = cells.sum(axis=1)
        expected = (row_totals * per_record[:, None]).T @ column_totals
        row_spreads = _spreads(row_totals) * (per_record * per_other)[:, None, None]
        column_spreads = _spreads(column_totals) * per_record[:, None, None]
        deviations = (cells.sum(axis=0) - expected).reshape(-1)
        moments = Moments(deviations, _summed_kronecker(row_spreads, column_spreads))
        if not with_odds:
            return moments, None

        self._per_record = stage.keep(self.label + "per record", per_record)
        self._per_other = stage.keep(self.label + "per other", per_other)
        is_filled = routines.at_least(cells, 0.5, self._records, tolerance=0.25)
        return moments, OddsSums(**_odds_terms(cells, is_filled, per_record))

    @override
    def homogeneity_sums(self, ratio: float, least_variance: float) -> Program[HomogeneitySums]:
        yield from ()  # It takes no sum.
        cells = self._cells
        if ratio < 1:
            # Swapping the columns changes none of the results, and bounds the root below.
            cells = cells[:, :, ::-1]
            ratio = 1 / ratio
        psi = max(ratio, _LEAST_RATIO)
        n = cells.sum(axis=(1, 2))
        p = cells[:, 0].sum(axis=1) * self._per_record
        q = cells[:, :, 0].sum(axis=1) * self._per_record

        # The fitted first cell's share of n solves a quadratic, whose root lies from 1 to ψ.
        slope = 1 + (psi - 1) * (p + q)
        discriminant = slope * slope - 4 * psi * (psi - 1) * (p * q)
        per_root = routines.inverse_root(discriminant, 0.99, 1.01 * psi * psi)
        a = (slope - discriminant * per_root) / (2 * (psi - 1))
        b, c, d = p - a, q - a, 1 - p - q + a
        weight = self._is_informative * per_root
        variance = (a * d) * (n * weight)
        deviation = (cells[:, 0, 0] - n * a) * self._is_informative
        # The slope of the variance in the first cell. Its square, over the variance, is γ².
        tilt = (a * a + d * d - psi * psi * (b * b + c * c)) * (weight * per_root)

        per_variance = routines.reciprocal(variance, least_variance, self._records, error=1e-10)
        smallness = sparse_strata.SIZE_WEIGHT * (self._is_informative * self._per_other)
        return HomogeneitySums(
            squares=(deviation * deviation) @ per_variance,
            deviation=deviation.sum(),
            variance=variance.sum(),
            sparseness=(tilt * tilt) @ per_variance + smallness.sum(),
        )


def _reals(*shape: int) -> Part:
    return Part(shape, limit=2 * MOST_RECORDS, resolution=_FINE)


def _heads(coins: Coins, own: Counts, secret: bytes | None) -> list[int]:
    """Toss a site's coins for each total. Without a lasting secret, its strata stand in for it."""
    sides = np.append(own.sum(axis=(0, 2)), own.sum(axis=(0, 1))).tolist()
    return [coins.heads(secret or own.tobytes(), Tossed.TEST_TOTAL, total) for total in sides]


def _informative(strata: Counts) -> Counts:
    has_rows = np.count_nonzero(strata.sum(axis=2), axis=1) > 1
    has_columns = np.count_nonzero(strata.sum(axis=1), axis=1) > 1
    return np.asarray(strata[has_rows & has_columns])


def _without_empty_levels(strata: Numbers, rows: ArrayLike, columns: ArrayLike) -> Numbers:
    return strata[:, np.asarray(rows)][:, :, np.asarray(columns)]


def _own_moments(strata: Counts) -> dict[str, ArrayLike]:
    """Return a site's terms of d, and of V in exact arithmetic."""
    rows = strata.sum(axis=2)
    columns = strata.sum(axis=1)
    deviations = strata.sum(axis=0) - mantel_haenszel.expected(rows, columns)
    n = rows.sum(axis=1).astype(object)
    weights = 2**_COVARIANCE_BITS // (n * n * (n - 1))
    row_spreads = _spreads(rows.astype(object)) * weights[:, None, None]
    covariance = _summed_kronecker(row_spreads, _spreads(columns.astype(object)))
    return {
        "deviations": deviations.ravel(),
        "covariance": _as_fractions(covariance, 2**_COVARIANCE_BITS),
    }


def _own_odds(strata: Counts) -> dict[str, ArrayLike]:
    return dict(_odds_terms(strata, strata > 0, 1 / strata.sum(axis=(1, 2))))


def _spreads(totals: Numbers) -> Numbers:
    """Return n diag(t) - t tᵀ for each stratum's totals t. It is n² times their covariance."""
    identity = np.eye(totals.shape[1], dtype=int)
    scaled = totals * totals.sum(axis=1)[:, None]
    spreads: Numbers = scaled[:, :, None] * identity - totals[:, :, None] * totals[:, None, :]
    return spreads


def _summed_kronecker(of_rows: Numbers, of_columns: Numbers) -> Numbers:
    """Return the sum over the strata of the Kronecker product of two matrices."""
    layers, height, _ = of_rows.shape
    _, width, _ = of_columns.shape
    products = of_rows.reshape(layers, height**2).T @ of_columns.reshape(layers, width**2)
    order = np.arange((height * width) ** 2).reshape(height, height, width, width).swapaxes(1, 2)
    by_cell: Numbers = products.reshape(-1)[order.reshape(height * width, -1)]
    return by_cell


def _odds_terms(cells: Numbers, is_filled: Numbers, per_record: Numbers) -> dict[str, Numbers]:
    """Return the fields of `OddsSums`."""
    a_and_b = cells[:, 0]
    d_and_c = cells[:, 1, ::-1]
    products = (a_and_b * d_and_c) * per_record[:, None]
    shares = (a_and_b + d_and_c) * per_record[:, None]
    return {
        "products": products.sum(axis=0),
        "weighted": shares.T @ products,
        "paired": (cells * is_filled[:, ::-1, ::-1]).sum(axis=0),
    }
