"""A finding: one test in a result, whichever analysis made it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fedchi2_flwr.notices import Notice
from fedchi2_flwr.stats.cellwise import Stratum, TableDetails
from fedchi2_flwr.stats.effects import Effect, Homogeneity

# How a report names a level that only one record has.
LONE_LEVEL = "(a level with one record)"

# The least and the most that a number of records can be. The most is None if it is not known.
RecordBounds = tuple[int, int | None]


def bounds_left_out(records: RecordBounds, counted: int | None) -> RecordBounds | None:
    """Bound how many of all `records` are not among those `counted`, if anything is known."""
    least, most = records
    if counted is None or (most is None and least <= counted):
        return None
    return least - counted, None if most is None else most - counted


@dataclass(frozen=True)
class Wording:
    """An analysis's own words. A result carries them, so that showing it needs no analysis.

    Attributes
    ----------
    title
        The result's heading.
    claim, unnamed_subject
        What a small p-value is evidence of. In it, `{subject}` stands for the names of the columns
        or, for arrays, for `unnamed_subject`. Only `Chi2Result` reads them. Another kind of result
        words its conclusion in its `chapter`, and can leave them empty.
    ranking
        How a batch is put in order: by evidence, by its selection, or with the closest fit first.
    test
        How a methods section names the test. Ledgers store a hash of it, and would count a repeated
        test as new if it were reworded.
    """

    title: str
    claim: str = ""
    unnamed_subject: str = ""
    ranking: Literal["evidence", "selection", "closeness"] = "evidence"
    test: str = ""


@dataclass(frozen=True)
class Estimate:
    """A number that goes with a test, under the label that a reader knows it by."""

    label: str
    value: float
    interval: tuple[float, float] | None = None
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Marginal:
    """The pooled count of each level of one variable, or None where that is withheld."""

    name: str
    levels: tuple[str, ...]
    totals: tuple[int | None, ...]

    @property
    def shown_levels(self) -> list[str]:
        """The levels for a report, which is shared. A label of one record points to a person."""
        pairs = zip(self.levels, self.totals, strict=True)
        return [LONE_LEVEL if total == 1 else level for level, total in pairs]

    def shown(self, levels: Sequence[str]) -> list[str]:
        """Return some of the levels as a report shows them."""
        names = dict(zip(self.levels, self.shown_levels, strict=True))
        return [names.get(level, level) for level in levels]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One test. Most fields are those of `Chi2Result`, and a number that is withheld is NaN.

    Attributes
    ----------
    name
        What was tested: the columns, a term of a vocabulary, or a distribution.
    statistic, dof
        The test's own statistic, such as χ², t or z, and its degrees of freedom.
    pvalue_method
        How the p-value was found. "asymptotic" is the tail of a reference distribution, such as χ²
        or t. The others are "monte-carlo", "bootstrap", "exact" (conditional on the marginals),
        "bound" and "withheld". The default means that no test was made, so every test must set it.
    marginals
        For each tested column, its name and the totals of its levels, if those were opened. With
        empty `levels` and `totals`, a `Marginal` only names its column.
    pvalue_adjusted, rejected
        The p-value after allowing for the other tests of a batch, and the decision.
    reliable
        False if the p-value is asymptotic on a sparse table.
    merged_rows
        Under `min_cell`, how many rows were tested as one.
    at_floor
        Whether the p-value is only an upper bound, such as the least that a simulation can give.
    excluded
        The pooled records that this test left out, if that number is known.
    n_is_rounded
        In a batch, whether `min_cell` had `n` and the marginals rounded down.
    excluded, excluded_bounds
        The pooled records that this test left out, if that number is known, or else its bounds.
    """

    name: str
    statistic: float
    pvalue: float
    dof: int
    n: int
    cramers_v: float | None = None
    correction: bool = False
    pvalue_method: str = "untested"
    pvalue_asymptotic: float | None = None
    pvalue_adjusted: float | None
    rejected: bool = False
    reliable: bool = True
    interval: tuple[float, float] | None = None
    z: float | None = None
    odds_ratio: float | None = None
    merged_rows: int | None = None
    notices: tuple[Notice, ...] = ()
    marginals: tuple[Marginal, ...] = ()
    at_floor: bool = False
    excluded: int | None = None
    table: TableDetails | None = None
    strata: tuple[Stratum, ...] = ()
    effects: tuple[Effect, ...] = ()
    homogeneity: Homogeneity | None = None
    statistic_step: float | None = None
    n_is_rounded: bool = False
    excluded_bounds: RecordBounds | None = None

    @property
    def columns(self) -> list[str]:
        """The names of the tested columns. Arrays have none."""
        return [marginal.name for marginal in self.marginals if marginal.name]

    @property
    def is_named_after_columns(self) -> bool:
        """False for a term of a vocabulary, a distribution, or a table's place in an array."""
        return self.name == " × ".join(self.columns)

    @property
    def known_n(self) -> int | None:
        """The number of records, or None if it is withheld."""
        return None if self.pvalue_method == "withheld" and not self.n else self.n

    def left_out_of(self, records: int) -> int | None:
        """Return how many of all `records` the test left out, or None if that is not known."""
        if self.known_n is None or self.n > records:
            return None
        return records - self.n

    @property
    def estimates(self) -> list[Estimate]:
        """The statistic, with its interval if it is an estimate, and then the effect sizes."""
        correction = "with Yates' correction" if self.correction else ""
        estimates = [Estimate("statistic", self.statistic, self.interval, correction)]
        if self.z is not None:
            estimates.append(Estimate("z", self.z))
        if self.cramers_v is not None:
            estimates.append(Estimate("Cramér's V", self.cramers_v))
        # `effects` has the same odds ratio, with its interval.
        if self.odds_ratio is not None and not self.effects:
            estimates.append(Estimate("odds ratio", self.odds_ratio, note="Mantel–Haenszel"))
        return estimates
