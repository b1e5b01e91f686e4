"""A finding: one row of a result, whichever analysis made it."""

from dataclasses import dataclass
from typing import Literal

from fedchi2_flwr.notices import Notice
from fedchi2_flwr.stats.cellwise import Stratum, TableDetails
from fedchi2_flwr.stats.effects import Effect, Homogeneity


@dataclass(frozen=True)
class Wording:
    """An analysis's own words. A result carries them, so that showing it needs no analysis."""

    title: str
    # What a small p-value is evidence of. `{subject}` stands for the names of the columns.
    claim: str = ""
    unnamed_subject: str = ""
    # How a batch is put in order: by evidence, by its selection, or with the closest fit first.
    ranking: Literal["evidence", "selection", "closeness"] = "evidence"
    # How a methods section names the test.
    test: str = ""


@dataclass(frozen=True)
class Estimate:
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


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One test. It is not `reliable` if its p-value is asymptotic on a sparse table.

    Under `min_cell`, `merged_rows` were tested as one. What is withheld is NaN.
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
    # Whether the p-value is only an upper bound, such as the least that a simulation can give.
    at_floor: bool = False
    excluded: int | None = None
    table: TableDetails | None = None
    strata: tuple[Stratum, ...] = ()
    effects: tuple[Effect, ...] = ()
    homogeneity: Homogeneity | None = None

    @property
    def estimates(self) -> list[Estimate]:
        """The statistic, with its interval if it is an estimate, and then the effects."""
        effects = (
            ("z", self.z, ""),
            ("Cramér's V", self.cramers_v, ""),
            ("odds ratio", None if self.effects else self.odds_ratio, "Mantel–Haenszel"),
        )
        correction = "with Yates' correction" if self.correction else ""
        return [
            Estimate("statistic", self.statistic, self.interval, correction),
            *(Estimate(label, x, note=note) for label, x, note in effects if x is not None),
        ]
