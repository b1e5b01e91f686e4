"""What to make of a test that the keepers calculated under `min_cell`, or withheld."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference import contrasts, suppressed_tables
from fedchi2_flwr.inference.contrasts import Contrast
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.pvalues import Measurement
from fedchi2_flwr.inference.stratified_table import LEAST_SHARE_KEPT
from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.summands.whole_table.comparison_program import FEW_DOF
from fedchi2_flwr.releases.summands.whole_table.crude_table import Shortfall, Unanswered
from fedchi2_flwr.releases.summands.whole_table.strata_odds import CommonOdds
from fedchi2_flwr.releases.summands.whole_table.strata_program import StrataAnswer
from fedchi2_flwr.releases.whole_tables import CmhBySite
from fedchi2_flwr.results.finding import Finding
from fedchi2_flwr.results.kinds import Chi2Result
from fedchi2_flwr.stats import effects, sparse_strata, tables
from fedchi2_flwr.stats.effects import Homogeneity
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.question import Table

_SHORTFALLS = {
    Shortfall.SMALL_COUNT: Template(
        "small-pooled-count",
        "There is no statistic for {subject}, whose pooled counts include one from 1 to "
        "{largest}. {remedy}",
    ),
    Shortfall.FEW_RECORDS: Template(
        "few-informative-records",
        "To hide counts from 1 to {largest}, there is no statistic for {subject}: within the "
        "strata, some comparison of levels could rest on so few records. Use fewer strata. "
        "{remedy}",
    ),
    Shortfall.FEW_SITES: Template(
        "few-informative-sites",
        "There is no statistic for {subject}, since it would describe single sites: too few sites "
        "have over {largest} records that count towards it.",
    ),
    Shortfall.SMALL_COUNT_AT_A_SITE: Template(
        "small-count-at-a-site",
        "There is no statistic for {subject}, since some site has from 1 to {largest} records of "
        "one level, and comparing the sites could show that. Large pooled counts do not help: with "
        f"up to {FEW_DOF} degrees of freedom any such count withholds the test, and with more, "
        "those in cells that expect under 1 record can. {remedy}",
    ),
    Shortfall.UNDOES_TABLE1: Template(
        "trend-undoes-table1",
        "There is no statistic for {subject}, since its totals would give away a count that the "
        "study's Table 1 hides, even if only one of missing values. Take the column out of the "
        "Table 1, or keep the records that have it, with `where`.",
    ),
}
_NO_ODDS = Template(
    "odds-withheld",
    "An odds ratio is left out for {test}, because it would be 0 or infinite, or rest on {largest} "
    "records or fewer in one of its cells.",
)
_NO_HOMOGENEITY = Template(
    "homogeneity-withheld",
    "A Breslow–Day test is left out for {test}, because only one stratum counts, or some have too "
    "few records in some cell for its p-value to hold. The common odds ratio and its test do not "
    "need that.",
    informs=True,
)
_EXPOSED_COUNT = Template(
    "two-strata-small-count",
    "For {test}, only two strata count, and one has a count from 1 to {largest}. To limit what the "
    "answer shows of it, there is no Breslow–Day test, and the odds ratio is rounded to within a "
    "sixteenth of its standard error.",
    informs=True,
)
_NEEDS_TWO_LEVELS = Template(
    "sealed-effects-need-two-levels",
    "With strata under seal, there are effects only if both columns have exactly two levels.",
)
_FEW_STRATA = Template(
    "few-strata",
    "Few strata count, so the answer narrows down their own tables. The statistic is rounded "
    "down to steps of {step:g}.",
    exposure=True,
    brief="With few strata, these narrow down their tables.",
)
_ROUNDED_TOTALS = Template(
    "rounded-totals",
    "To hide counts from 1 to {largest}, such as a few records that the test leaves out, n and the "
    "totals are not exact. They cover only {covered}. Each total is rounded down, by less than "
    "{step}, but not below {min_cell}. The test itself uses the exact counts.",
)
_OPEN_VERDICT = Template(
    "rounding-leaves-verdict-open",
    "The statistic of {test} is rounded down to a step of {step:g}, so its p-value lies from "
    "{low:.4g} to {high:.4g}. The larger is reported. That leaves it open whether the test is "
    "significant at {alpha:g}.",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class CalculatedStrata(Measurement):
    """A Cochran–Mantel–Haenszel statistic, of whose V only a few verdicts are known.

    The `statistic` has the continuity correction already, if that was asked for.
    """

    # The marginals as they were opened. They are all zero for a table that is withheld.
    rows: Counts
    columns: Counts
    answer: StrataAnswer | None = None
    # Further fields of the finding, such as its effects.
    more: dict[str, Any] = field(default_factory=dict)

    @property
    def is_withheld(self) -> bool:
        """Whether the table has no statistic for the sake of small counts."""
        return self.answer is None

    @property
    def has_rounded_totals(self) -> bool:
        """Whether `n` and the marginals were rounded down."""
        return self.answer is not None and self.answer.step_of_totals > 1

    @property
    def table_dof(self) -> int:
        """(r - 1)(c - 1), which `dof` reaches if every contrast varies within some stratum."""
        return tables.degrees_of_freedom(self.rows, self.columns)

    @override
    def expected(self) -> Reals:
        """Return a lower bound on what `StratifiedTable.expected` would give."""
        share_kept = self.answer.share_kept if self.answer else 0.0
        return np.maximum(self._pooled() * share_kept, sparse_strata.LEAST_VARIANCE)

    @override
    def is_sparse(self) -> bool:
        """Apply the rule of `StratifiedTable.is_sparse` to the keepers' verdicts."""
        answer = self.answer
        if answer is None or not answer.has_least_variance:
            return True
        if answer.has_typical_variance:
            return False
        is_like_pooled = self.dof == self.table_dof and answer.share_kept >= LEAST_SHARE_KEPT
        return not (is_like_pooled and tables.meets_cochran(self._pooled()))

    @override
    def corrected(self) -> float | None:
        return self.statistic if self.answer and self.answer.is_corrected else None

    @override
    def untested(self) -> Finding:
        finding = suppressed_tables.no_finding(self.n) if self.is_withheld else super().untested()
        return replace(finding, **self.more)

    def warn_if_verdict_is_open(self, test: str, run: FinishedRun, adjustment: float = 1) -> None:
        """Do as the function of this name, with the table's own step."""
        if self.answer and self.dof:
            step = self.answer.step
            warn_if_verdict_is_open(test, self.statistic, self.dof, step, run, adjustment)

    def _pooled(self) -> Reals:
        return tables.expected_counts(self.rows[self.rows > 0], self.columns[self.columns > 0])


def withheld_result(analysis: str, outcome: Unanswered, run: FinishedRun) -> Chi2Result:
    """Return the result of a single test that has no statistic, and say why."""
    _warn_of_shortfalls([outcome], run)
    result = suppressed_tables.no_result(analysis, run.opened.release.method, outcome.n)
    return replace(result, marginals=run.bare_marginals())


def warn_of_rounded_totals(step: int, covered: str, run: FinishedRun) -> None:
    """Say so if totals were rounded to a `step` above 1. `covered` names the records in them."""
    if step > 1:
        largest = run.largest_hidden_count
        run.warn(_ROUNDED_TOTALS(largest=largest, covered=covered, step=step, min_cell=largest + 1))


def warn_if_verdict_is_open(
    test: str, statistic: float, dof: int, step: float, run: FinishedRun, adjustment: float = 1
) -> None:
    """Warn if a statistic that was rounded down is not significant, and the exact one could be.

    `adjustment` is the factor by which a screening has raised the test's p-value.
    """
    alpha = run.common.error_rate.alpha
    low, high = (adjustment * scipy.special.chdtrc(dof, [statistic + step, statistic])).tolist()
    if low <= alpha < high:
        run.warn(_OPEN_VERDICT(test=test, step=step, low=low, high=high, alpha=alpha))


def of_strata(
    run: FinishedRun, contrast: Contrast, confidence: float, wants_effects: bool
) -> list[CalculatedStrata]:
    """Return what the keepers established about each of the analysis's stratified tables."""
    outcomes = run.values(object)
    _warn_of_shortfalls([each for each in outcomes if isinstance(each, Unanswered)], run)
    answers = [each for each in outcomes if isinstance(each, StrataAnswer)]
    # A batch states one resolution for all its tests.
    step = max((answer.step for answer in answers), default=0.0)
    if any(answer.has_few_strata for answer in answers):
        run.warn(_FEW_STRATA(step=step))
    step_of_totals = max((answer.step_of_totals for answer in answers), default=1)
    covered = "the strata in which both columns vary"
    if len(run.tables) > 1:
        rounded = sum(answer.step_of_totals > 1 for answer in answers)
        covered += f", in the {rounded:,} table(s) concerned"
    warn_of_rounded_totals(step_of_totals, covered, run)

    measured = []
    for table in run.tables:
        outcome = run.value(object, table)
        if isinstance(outcome, StrataAnswer):
            more = _effects(table, outcome, run, contrast, confidence) if wants_effects else {}
            own = CalculatedStrata(
                n=int(outcome.rows.sum()),
                dof=outcome.rank,
                statistic=outcome.statistic,
                rows=outcome.rows,
                columns=outcome.columns,
                answer=outcome,
                more=more | {"statistic_step": outcome.step},
            )
        else:
            block = run.question.block(table)
            own = CalculatedStrata(
                n=run.value(Unanswered, table).n,
                dof=0,
                statistic=0.0,
                rows=np.zeros(block.rows, np.int64),
                columns=np.zeros(block.columns, np.int64),
            )
        measured.append(replace(own, resolution=step or None))
    return measured


def interval_of(odds: CommonOdds, confidence: float) -> effects.Interval:
    """Return an interval that holds the exact one, so that rounding cannot make it exclude 1."""
    most_variance = odds.log_variance * math.exp(odds.variance_error)
    ratio, low, high, _ = effects.of_ratio(odds.ratio, most_variance, confidence)
    slack = math.exp(odds.ratio_error)
    return ratio, low / slack, high * slack, confidence


def _warn_of_shortfalls(outcomes: list[Unanswered], run: FinishedRun) -> None:
    shortfalls = [outcome.shortfall for outcome in outcomes]
    if Shortfall.TOO_MANY_RECORDS in shortfalls:
        raise InputError(
            f"under min_cell, this test takes at most {limits.MAX_RECORDS_UNDER_SEAL:,} records"
        )
    for shortfall, warning in _SHORTFALLS.items():
        if count := shortfalls.count(shortfall):
            names = run.names(run.tables[0])[-2:] if len(run.tables) == 1 else []
            subject = " × ".join(names) or f"{count:,} table(s)"
            largest = run.largest_hidden_count
            run.warn(warning(count=count, subject=subject, largest=largest, remedy=_remedy(run)))


def _remedy(run: FinishedRun) -> str:
    """Advise from the study's settings alone, so that the advice shows nothing of the counts."""
    blocks = map(run.question.block, run.tables)
    if any(max(block.rows, block.columns) > 2 for block in blocks):
        return "Merge rare levels with aliases or `other`."
    return (
        "Two levels cannot be merged, so it takes more records of the rare one: widen any subgroup "
        "in `where`, or move the cut-off that defines the levels."
    )


def _effects(
    table: Table, answer: StrataAnswer, run: FinishedRun, contrast: Contrast, confidence: float
) -> dict[str, Any]:
    """Return the fields of a finding that concern its common odds ratio."""
    if tables.degrees_of_freedom(answer.rows, answer.columns) != 1:
        if contrast != Contrast():
            run.warn(_NEEDS_TWO_LEVELS())
        return {}
    by_site = isinstance(run.opened.release, CmhBySite)
    test = contrasts.stratified_name(run, table, by_site)
    if answer.odds is None:
        run.warn(_NO_ODDS(test=test, largest=run.largest_hidden_count))
        return {}
    fields: dict[str, Any] = {"odds_ratio": answer.odds.ratio}
    if answer.homogeneity:
        statistic, dof, step = answer.homogeneity
        warn_if_verdict_is_open(f"the Breslow–Day test for {test}", statistic, dof, step, run)
        pvalue = float(scipy.special.chdtrc(dof, statistic))
        fields["homogeneity"] = Homogeneity(statistic=statistic, pvalue=pvalue, dof=dof, step=step)
    elif answer.has_exposed_count:
        run.warn(_EXPOSED_COUNT(test=test, largest=run.largest_hidden_count))
    else:
        run.warn(_NO_HOMOGENEITY(test=test))

    indices = contrast.indices(run, table, answer.rows, answer.columns)
    if indices is None:
        return fields
    reference, outcome = indices
    first_row, second_row = np.flatnonzero(answer.rows).tolist()
    first_column, _ = np.flatnonzero(answer.columns).tolist()
    # The opened ratio compares the second row with the first on the second column.
    if (reference == first_row) == (outcome == first_column):
        fields["odds_ratio"] = 1 / answer.odds.ratio
    interval = interval_of(answer.odds._replace(ratio=fields["odds_ratio"]), confidence)
    level = second_row if reference == first_row else first_row
    estimates: contrasts.Estimates = [("odds_ratio", interval, False)]
    labelled = contrasts.labelled(run.question, table, level, reference, outcome, estimates)
    return fields | {"effects": tuple(labelled)}
