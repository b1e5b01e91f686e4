"""The result of one test."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import scipy
from typing_extensions import override

from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.render import charts
from fedchi2_flwr.render.document import AppendixFigure, Chapter, Fact, Room
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.results import count_tables, effect_tables, methods_text, phrases, run_text
from fedchi2_flwr.results.base import ResultPart
from fedchi2_flwr.results.finding import Estimate, Finding, Marginal
from fedchi2_flwr.results.stored_values import (
    effect_columns,
    effects_in_one_row,
    finite_or_none,
    homogeneity_columns,
    with_nan_restored,
)
from fedchi2_flwr.stats.cellwise import Stratum, TableDetails
from fedchi2_flwr.stats.effects import Effect, Homogeneity
from fedchi2_flwr.stats.fdr import SaffronStep
from fedchi2_flwr.stats.montecarlo import Simulation
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.text import joined

_KEPT_OUT = Template("not-in-ledger", "The p-value is unreliable, so it stays out of the ledger.")
_FLOOR = Template(
    "floor-above-level", "The simulation's floor is above the level; raise `simulations` next time."
)
_SCALE_OF_SKEW = "near 0 if records were dealt out at random, 1 if sorted by class"


@dataclass(frozen=True, kw_only=True, repr=False)
class Chi2Result(ResultPart):
    """The result of one test.

    Attributes
    ----------
    statistic
        The χ² statistic on the clients that finished. An estimate if `interval` is set.
    pvalue, pvalue_method
        The p-value to report, and whether it is "asymptotic", "monte-carlo" or, under
        differential privacy, "bootstrap". If `min_cell` leaves nothing to test, it is "withheld",
        and the statistic and the p-value are NaN.
    reliable
        False if the p-value is asymptotic on a sparse table, or is that of method "paper".
    dof, n
        The table's degrees of freedom and number of records.
    correction
        Whether Yates' correction was applied.
    cramers_v
        Cramér's V, from the uncorrected statistic.
    skew
        In a comparison of sites, Cramér's V beyond what chance gives. It is near 0 if the records
        were dealt out at random, and 1 if no two sites share a class or each has only one. It is
        None if sites left between the two sums, or if much of it could be due to a few records.
    pvalue_bound
        In a comparison of sites that is not `reliable`, the most that the exact p-value can be.
    tested, reference_dof
        The value that the p-value refers to, and the degrees of freedom of its asymptotic null.
        They differ from `statistic` and `dof` for a sketch.
    resolution
        For a sealed statistic, the most that the keepers' rounding can have moved it.
    statistic_step
        If `min_cell` had the statistic rounded down, the step. The p-value then errs on the high
        side.
    effects
        With method "table" or strata by site: each `measure`, with its `estimate`, `low` and
        `high`, for a `level` of x against its `reference`, on an `outcome` of y.
    homogeneity
        For a stratified 2×2 table, Breslow and Day's test that all strata have one odds ratio.
    table, strata
        With method "table": the pooled counts with their residuals, and each stratum's counts.
    odds_ratio
        Mantel and Haenszel's common odds ratio, for a stratified 2×2 test where it is finite.
    z
        For a test with a direction, the root of the statistic with its sign.
    online
        SAFFRON's decision, if the result went into a ledger.
    """

    kind: ClassVar[str] = "test"

    statistic: float
    pvalue: float
    dof: int
    n: int
    interval: tuple[float, float] | None = None
    confidence: float | None = None
    cramers_v: float | None = None
    correction: bool = False
    reliable: bool = True
    pvalue_method: str
    pvalue_asymptotic: float | None
    tested: float
    reference_dof: int
    simulation: Simulation | None = None
    encoding_size: int | None = None
    resolution: float | None = None
    marginals: tuple[Marginal, ...] = ()
    table: TableDetails | None = None
    odds_ratio: float | None = None
    online: SaffronStep | None = None
    z: float | None = None
    strata: tuple[Stratum, ...] = ()
    effects: tuple[Effect, ...] = ()
    homogeneity: Homogeneity | None = None
    alpha: float = 0.05
    skew: float | None = None
    pvalue_bound: float | None = None
    statistic_step: float | None = None

    @classmethod
    def from_finding(
        cls,
        finding: Finding,
        *,
        analysis: str,
        method: str,
        tested: float,
        reference_dof: int,
        simulation: Simulation | None,
        resolution: float | None,
    ) -> Self:
        """Make the result of an analysis that has only this finding. `findings` undoes it."""
        return cls(
            analysis=analysis,
            method=method,
            tested=tested,
            reference_dof=reference_dof,
            simulation=simulation,
            resolution=resolution,
            statistic=finding.statistic,
            pvalue=finding.pvalue,
            dof=finding.dof,
            n=finding.n,
            cramers_v=finding.cramers_v,
            correction=finding.correction,
            pvalue_method=finding.pvalue_method,
            pvalue_asymptotic=finding.pvalue_asymptotic,
            reliable=finding.reliable,
            interval=finding.interval,
            z=finding.z,
            odds_ratio=finding.odds_ratio,
            notices=finding.notices,
            marginals=finding.marginals,
            excluded=finding.excluded,
            excluded_bounds=finding.excluded_bounds,
            table=finding.table,
            strata=finding.strata,
            effects=finding.effects,
            homogeneity=finding.homogeneity,
            statistic_step=finding.statistic_step,
        )

    @classmethod
    @override
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return super().from_dict(with_nan_restored(stored))

    @property
    @override
    def findings(self) -> tuple[Finding]:
        finding = Finding(
            name=self._name,
            pvalue_adjusted=None,
            rejected=self.online is not None and self.online.rejected,
            statistic=self.statistic,
            pvalue=self.pvalue,
            dof=self.dof,
            n=self.n,
            cramers_v=self.cramers_v,
            correction=self.correction,
            pvalue_method=self.pvalue_method,
            pvalue_asymptotic=self.pvalue_asymptotic,
            reliable=self.reliable,
            interval=self.interval,
            z=self.z,
            odds_ratio=self.odds_ratio,
            notices=self.notices,
            marginals=self.marginals,
            excluded=self.excluded,
            excluded_bounds=self.excluded_bounds,
            table=self.table,
            strata=self.strata,
            effects=self.effects,
            homogeneity=self.homogeneity,
            statistic_step=self.statistic_step,
            n_is_rounded=bool(self._bound_on_n),
        )
        return (finding,)

    @property
    @override
    def heading(self) -> str:
        return f"{self.words.title}: {self._name}" if self._name else self.words.title

    @override
    def with_excluded(self, records: int) -> Self:
        (finding,) = self.findings
        return replace(self, excluded=finding.left_out_of(records))

    @override
    def with_alpha(self, alpha: float) -> Self:
        return replace(self, alpha=alpha)

    def with_decisions(
        self, steps: Sequence[SaffronStep | None], notices: Sequence[Notice]
    ) -> Self:
        """Return a copy with a ledger's decision, which may be None, and its notices."""
        (step,) = steps
        if step is None:
            return self.with_notices(notices or [_KEPT_OUT()])
        if self.simulation and self.simulation.floor > step.level:
            notices = [*notices, _FLOOR()]
        return replace(self, online=step).with_notices(notices)

    @override
    def chapter(self, room: Room) -> Chapter:
        findings = self.findings
        tables = count_tables.opened_tables(findings, self.stratified_by, room.tests_with_counts)
        is_table_printed = any(table.fits_across_terminal for table in tables)
        return Chapter(
            title=self.heading,
            conclusion=self._conclusion(),
            facts=list(self._facts()),
            tables=tables,
            levels_table=None if tables else count_tables.levels_table(findings),
            levels_list=() if is_table_printed else count_tables.levels_list(findings),
            figures=effect_tables.forest_plots(findings, room.plotted_effects),
            effects=effect_tables.effects_table(
                findings, self.stratified_by, room.tests_with_effects
            ),
            exclusions=[run_text.records_left_out(self, findings)],
        )

    @override
    def methods_sentences(self) -> Iterator[str]:
        yield from methods_text.tests(self, self.findings)
        yield from methods_text.pvalues(self, self.findings, adjust=None)
        yield from methods_text.effects(self, self.findings)

    @override
    def appendix(self) -> list[AppendixFigure]:
        if not self.dof:
            return []
        heading = "The statistic under the null hypothesis"
        if self._name:
            heading += f": {self._name}"
        if self.simulation:
            caption = f"Shaded: the middle 98% of {self.simulation.draws:,} simulated tables."
            values, densities = _simulated_null(self.simulation)
        else:
            caption = f"Shaded: χ² with {self.reference_dof:,} degree(s) of freedom."
            values, densities = _asymptotic_null(self.reference_dof)
        if self.interval and self.reference_dof != self.dof:
            caption += (
                " The value drawn is the sketch's squared norm, from which the statistic is scaled."
            )
        return [AppendixFigure(heading, caption, charts.null_plot(values, densities, self.tested))]

    @override
    def sheet_rows(self) -> list[SheetRow]:
        test = self._test_columns()
        return [test | cell for cell in self._cell_columns()] or [test]

    @override
    def rows_in_study(self) -> list[SheetRow]:
        return [self._test_columns()]

    @override
    def appended_in_study(self) -> list[SheetRow]:
        return [effects_in_one_row(self.effects) | self._strata_column() | self._rounding_columns()]

    @override
    def appended_columns(self) -> list[SheetRow]:
        return [row | self._rounding_columns() for row in super().appended_columns()]

    def _rounding_columns(self) -> SheetRow:
        """Return a column for each number that `min_cell` had rounded down."""
        columns: SheetRow = {
            "statistic_step": self.statistic_step,
            "homogeneity_step": self.homogeneity.step if self.homogeneity else None,
            "n_is_rounded": bool(self._bound_on_n),
        }
        return {name: value for name, value in columns.items() if value}

    @property
    def _columns(self) -> list[str]:
        return [marginal.name for marginal in self.marginals if marginal.name]

    @property
    def _name(self) -> str:
        return " × ".join(self._columns)

    @property
    def _is_at_floor(self) -> bool:
        return self.simulation is not None and self.pvalue <= self.simulation.floor

    @property
    def _counts_sites_that_left(self) -> bool:
        """Whether this compares sites of which some left after the class shares were fixed."""
        return any(notice.code == "shares-of-leavers" for notice in self.notices)

    @property
    def _bound_on_n(self) -> str:
        """The words to put before `n`, which `min_cell` can have rounded down."""
        is_rounded = any(notice.code == "rounded-totals" for notice in self.notices)
        return "at least " if is_rounded else ""

    def _conclusion(self) -> str:
        if math.isnan(self.pvalue):
            if self.marginals and not any(marginal.levels for marginal in self.marginals):
                return "There is no test, because it could show a small count."
            return "There is no test, because too much of the table is withheld."
        subject = " and ".join(self._columns)
        if run_text.is_stratified_by_column(self):
            claim = f"{subject} are related within strata of {joined(self.stratified_by)}"
        else:
            claim = self.words.claim.replace("{subject}", subject or self.words.unnamed_subject)
        sites = f"{self.clients_finished:,} sites"
        if self._counts_sites_that_left:
            sites += " and those that left"
        records = f"{self._bound_on_n}{self.n:,} records"
        if self.pvalue <= self.alpha < (self.pvalue_bound or 0):
            return (
                f"At the {phrases.percent(self.alpha)} level, {records} from {sites} "
                f"leave it undecided whether {claim}, since some expected counts are too small."
            )
        strength = "evidence" if self.pvalue <= self.alpha else "no clear evidence"
        conclusion = (
            f"At the {phrases.percent(self.alpha)} level, {records} from "
            f"{sites} give {strength} that {claim} "
            f"({phrases.pvalue_clause(self.pvalue, self._is_at_floor)})."
        )
        if self.method == "paper":
            conclusion += " The p-value of method 'paper' is not reliable."
        return conclusion

    def _facts(self) -> Iterator[Fact]:
        records = self._bound_on_n + phrases.records(self.n, self.excluded, self.excluded_bounds)
        if math.isnan(self.statistic):
            yield Fact("statistic", phrases.WITHHELD)
            yield Fact("records", records if self.n else phrases.WITHHELD)
            yield Fact("method", self.method)
            return
        statistic, *effect_sizes = self.findings[0].estimates
        yield self._estimate_fact(statistic, self.statistic_step)
        yield Fact("p-value", self._pvalue_in_full())
        dof = str(self.dof)
        if self.min_cell and self.reference_dof > self.dof:
            dof += f" (the p-value uses the {self.reference_dof} before merging)"
        yield Fact("dof", dof)
        yield Fact("records", records)
        yield from map(self._estimate_fact, effect_sizes)
        if self.skew is not None:
            yield Fact("skew", f"{self.skew:.2f} ({_SCALE_OF_SKEW})")
        elif self.pvalue_bound is not None and not self._counts_sites_that_left:
            yield Fact("skew", "unknown (much of it could be due to a few records)")
        if self.homogeneity:
            yield _homogeneity_fact(self.homogeneity)
        if self.online:
            yield _decision_fact(self.online)
        if self.table:
            yield from self._other_tests(self.table)
        method = self.method
        if self.encoding_size:
            method += f", encoding size {self.encoding_size}"
        yield Fact("method", method)

    def _estimate_fact(self, estimate: Estimate, step: float | None = None) -> Fact:
        shown = phrases.statistic(estimate.value, step)
        if estimate.interval:
            low, high = estimate.interval
            level = phrases.percent(self.confidence or 0)
            shown = f"{estimate.value:.1f} (estimate; {level} interval {low:.1f} to {high:.1f})"
        notes = [estimate.note, phrases.rounding(step) if step else ""]
        if any(notes):
            shown += f" ({'; '.join(filter(None, notes))})"
        return Fact(estimate.label, shown)

    def _pvalue_in_full(self) -> str:
        simulation = self.simulation
        if self.pvalue_bound is not None:
            bound = f"the exact one is at most {phrases.pvalue(self.pvalue_bound)}"
            return f"{phrases.pvalue(self.pvalue)} (asymptotic; {bound})"
        if simulation is None:
            return f"{phrases.pvalue(self.pvalue)} (asymptotic)"
        notes = [f"{simulation.draws:,} simulated tables"]
        if self._is_at_floor:
            notes.append("the least they can give")
        else:
            notes.append(f"± {simulation.standard_error:.2g}, floor {simulation.floor:.2g}")
        if self.pvalue_asymptotic is not None:
            notes.append(f"asymptotic {phrases.pvalue(self.pvalue_asymptotic)}")
        return f"{phrases.pvalue(self.pvalue)} ({'; '.join(notes)})"

    def _other_tests(self, table: TableDetails) -> Iterator[Fact]:
        if g_test := table.divergences.get("log-likelihood"):
            pvalue = phrases.pvalue(g_test.pvalue_asymptotic)
            shown = f"{g_test.statistic:.4f}, asymptotic p {pvalue}"
            # Results of version 0.1, which have no wording, print as they did.
            if self.correction and self.wording:
                shown += " (with Yates' correction)"
            yield Fact("G-test", shown)
        if table.fisher_pvalue is not None:
            pvalue = phrases.pvalue(table.fisher_pvalue, table.fisher_at_floor)
            how = "simulated" if table.fisher_simulated else "exact"
            yield Fact("Fisher's test", f"p {pvalue} ({how})")

    def _test_columns(self) -> SheetRow:
        row: SheetRow = {
            "statistic": finite_or_none(self.statistic),
            "pvalue": finite_or_none(self.pvalue),
            "dof": self.dof,
            "n": self.n,
            "cramers_v": finite_or_none(self.cramers_v),
            "pvalue_method": self.pvalue_method,
            "method": self.method,
        }
        if self.z is not None:
            row["z"] = self.z
        row["excluded"] = self.excluded
        if self.skew is not None or self.pvalue_bound is not None:
            row |= {"skew": self.skew, "pvalue_bound": self.pvalue_bound}
        # An opened table has each effect in the row of its cell.
        if not self.table:
            row |= effect_columns(self.effects)
        return row | homogeneity_columns(self.homogeneity)

    def _cell_columns(self) -> Iterator[SheetRow]:
        if self.table is None or len(self.marginals) != 2:
            return
        x, y = self.marginals
        rows = zip(x.levels, self.table.counts, self.table.residuals, strict=True)
        for level, counts, residuals in rows:
            of_level = [effect for effect in self.effects if effect.level == level]
            for place, outcome in enumerate(y.levels):
                cell: SheetRow = {"row": level, "column": outcome}
                cell |= dict.fromkeys(("count", "percent_of_row", "residual", "stands_out"))
                if counts:
                    cell["count"] = counts[place]
                    cell["percent_of_row"] = 100 * counts[place] / sum(counts)
                if residuals:
                    cell["residual"] = residuals[place]
                    cell["stands_out"] = abs(residuals[place]) > count_tables.STANDS_OUT
                of_cell = [effect for effect in of_level if effect.outcome == outcome]
                yield cell | effect_columns(of_cell)


def _homogeneity_fact(test: Homogeneity) -> Fact:
    statistic = phrases.statistic(test.statistic, test.step)
    if test.step:
        statistic += f" ({phrases.rounding(test.step)})"
    numbers = f"{statistic} on {test.dof} dof, p {phrases.pvalue(test.pvalue)}"
    return Fact("Breslow–Day", f"{numbers} (do the strata's odds ratios differ?)")


def _decision_fact(step: SaffronStep) -> Fact:
    verdict = "rejected" if step.rejected else "not rejected"
    return Fact("SAFFRON", f"{verdict} at level {step.level:.3g}, as test {step.number:,}")


def _simulated_null(simulation: Simulation) -> tuple[Reals, Reals]:
    """Return the outline of a histogram, with a point for each upper corner of each bar."""
    heights, edges = np.histogram(simulation.percentiles, bins=16)
    return np.repeat(edges, 2)[1:-1], np.repeat(heights, 2).astype(float)


def _asymptotic_null(dof: int) -> tuple[Reals, Reals]:
    """Return points on the density of χ², over the middle 99.9% of it."""
    null = scipy.stats.chi2(dof)
    # The density at one degree of freedom has a pole at zero.
    values = np.linspace(max(null.ppf(0.0005), 0.03), null.ppf(0.9995), 300)
    return values, null.pdf(values)
