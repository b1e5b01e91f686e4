"""Stratified tables: which release each kind of strata needs, and what to make of it.

Every route ends in the Cochran-Mantel-Haenszel test of `stratified_table`. They differ in what is
opened, and so in the estimates that come with the test:

=================  ====================================  =====================================
Strata             What is opened                        Estimates
=================  ====================================  =====================================
Sites              The sums of the sites' own d and V    For 2×2, the common odds ratio. A second
                                                         round adds its interval and homogeneity.
Columns, "exact"   The strata's marginals, a statistic   None
Columns, "table"   The strata's cells                    Common odds ratios, residuals and, for
                                                         2×2, homogeneity
=================  ====================================  =====================================

Under `min_cell`, a stratified table is tested whole or not at all. Its rows are never merged.
Unless the method is "table", the keepers then calculate the answer, with the estimates of a 2×2
table, and nothing of a stratum is opened: see `whole_table_answers`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference import contrasts, whole_table_answers
from fedchi2_flwr.inference.contrasts import Contrast
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.stratified_table import StratifiedTable
from fedchi2_flwr.inference.whole_table_answers import CalculatedStrata
from fedchi2_flwr.limits import MAX_STRATIFIED_DOF
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.releases.catalog import (
    BlurredStrata,
    BlurredStrataWithOdds,
    CmhOrCheckedStrata,
    OpenCells,
    SealedStrata,
    SuppressedCells,
)
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.cells import PooledCounts, SuppressedCounts
from fedchi2_flwr.releases.summands.sealed_strata import CmhValues
from fedchi2_flwr.releases.summands.site_odds import ROUGH_NOISE
from fedchi2_flwr.releases.summands.site_strata import StrataSums, check_size, may_be_two_by_two
from fedchi2_flwr.releases.whole_tables import CmhByColumns, CmhBySite
from fedchi2_flwr.stats import effects, mantel_haenszel
from fedchi2_flwr.stats.cellwise import Stratum, TableDetails
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Question, Table

# An opened total of a stratum below this gets a warning.
_SMALL_TOTAL = 5

_UNSEALED = Template(
    "unsealed-strata",
    "The stratified sums are not sealed. With the marginals they come close to the pooled table, "
    "and with few sites they can narrow down each site's own marginals or counts.",
    exposure=True,
    brief="With few sites, these sums can narrow down a site's own counts.",
)
_SMALL_STRATA = Template(
    "small-strata",
    "Some strata have totals of only a few records, and those were opened. Merge rare levels of "
    "the strata, or use min_cell.",
    exposure=True,
    brief="Some strata's totals are small.",
)
_ROUGH = Template(
    "rough-odds",
    "There is no Breslow–Day test, because with so few and small sites it would give their tables "
    "away. For the same reason, the variance behind the interval can be off by {error:.0%}.",
    informs=True,
)
_SPARSENESS_WITHHELD = Template(
    "sparseness-withheld",
    "A Breslow–Day test is left out, because it needs a rough score of how sparse the strata are, "
    "and some site approved the study before its screen named that score. Ask the sites to approve "
    "the study again. The common odds ratio and its test do not need it.",
    informs=True,
)
_ODDS_LOST = Template(
    "odds-lost",
    "Sites left after the common odds ratio was found, so it has no interval, and there is no "
    "Breslow–Day test. The test itself is on the sites that finished.",
)
_NOT_SQUARE = Template(
    "effects-need-two-levels",
    "Stratified by site, there are effects only if both columns have exactly two levels.",
)
_WITHHELD = Template(
    "strata-withheld",
    "To hide counts from 1 to {largest}, {count} table(s) with too few records in some stratum "
    "have no statistic. Merge rare levels, or use fewer strata.",
)


class CmhChoices(NamedTuple):
    """The settings that a plan must fix if the keepers are to calculate the answer."""

    resolution: float
    correction: bool
    effects: bool


def by_site(own: tuple[Table, ...], choices: CmhChoices, draft: PlanBuilder) -> Release:
    """Return the release for tables stratified by site. Effects cost a 2×2 table one more round."""
    if draft.min_cell:
        return CmhBySite(tables=own, min_cell=draft.min_cell, **choices._asdict())
    if choices.effects and any(may_be_two_by_two(draft.so_far, table) for table in own):
        return BlurredStrataWithOdds(tables=own)
    return BlurredStrata(tables=own)


def by_columns(
    own: tuple[Table, ...], method: str, choices: CmhChoices, draft: PlanBuilder
) -> Release:
    """Return the release for tables stratified by columns alone."""
    if method in ("sketch", "paper"):
        raise InputError("strata go with method 'exact' or 'table'")
    if draft.min_cell:
        if method == "table":
            return SuppressedCells(tables=own, min_cell=draft.min_cell)
        return CmhOrCheckedStrata(tables=own, min_cell=draft.min_cell, **choices._asdict())
    if method == "table":
        return OpenCells(tables=own)
    return SealedStrata(tables=own, resolution=choices.resolution)


def check_levels(question: Question, table: Table, contrast: Contrast) -> None:
    """Refuse a table with too many levels, or without the level that the contrast names."""
    check_size(question, table, MAX_STRATIFIED_DOF)
    contrast.check(question, table)


def measure(
    run: FinishedRun, contrast: Contrast, confidence: float
) -> Sequence[StratifiedTable | CalculatedStrata]:
    """Return what the release established about each of the analysis's tables."""
    release = run.opened.release
    if isinstance(release, CmhByColumns | CmhBySite):
        return whole_table_answers.of_strata(run, contrast, confidence, release.effects)
    if run.holds(StrataSums):
        measured = _of_sites(run, contrast, confidence)
    elif run.holds(CmhValues):
        contrast.warn_if_unused(run)
        measured = [StratifiedTable.sealed(values) for values in run.values(CmhValues)]
        _warn_of_small_strata(run)
    else:
        measured = [_of_cells(table, run, contrast, confidence) for table in run.tables]
    if withheld := sum(table.is_withheld for table in measured):
        run.warn(_WITHHELD(largest=run.largest_hidden_count, count=withheld))
    return measured


def _of_sites(run: FinishedRun, contrast: Contrast, confidence: float) -> list[StratifiedTable]:
    """Measure each table from the sums of the sites' own terms."""
    if _odds_terms_are_stale(run):
        run.warn(_ODDS_LOST())
    measured = []
    for table, sums in zip(run.tables, run.values(StrataSums), strict=True):
        estimates = {}
        is_two_by_two = len(sums.odds) > 0
        if is_two_by_two:
            estimates = _odds_of_sites(table, sums, run, contrast, confidence)
        elif contrast != Contrast():
            run.warn(_NOT_SQUARE())
        measured.append(StratifiedTable.of_sums(sums, **estimates))
    run.warn(_UNSEALED())
    return measured


def _odds_terms_are_stale(run: FinishedRun) -> bool:
    """Whether the terms rest on an odds ratio from the prelude that covers sites that then left."""
    return bool(run.opened.release.prelude and run.opened.dropouts)


def _odds_of_sites(
    table: Table, sums: StrataSums, run: FinishedRun, contrast: Contrast, confidence: float
) -> dict[str, Any]:
    """Return the fields of a 2×2 table's finding that concern its common odds ratio.

    The sites add up Σ ad/n and Σ bc/n for [[a, b], [c, d]]. Their ratio compares the second row
    with the first on the second column, or equally the first row with the second on the first. If
    the reference and the outcome are both first or both second, the ratio is turned over.
    """
    concordant, discordant = sums.odds.tolist()
    indices = contrast.indices(run, table, sums.rows, sums.columns)
    terms = sums.odds_terms
    if terms is None or indices is None or _odds_terms_are_stale(run):
        if sums.odds.any() and not sums.odds.all():
            run.warn(contrasts.NO_COMMON_ODDS())
        is_turned_over = indices is not None and indices[0] == indices[1]
        numerator = discordant if is_turned_over else concordant
        denominator = concordant if is_turned_over else discordant
        return {"odds_ratio": numerator / denominator} if denominator > 0 else {}

    reference, outcome = indices
    ratio = concordant / discordant
    # Turning a ratio over changes only the sign of its logarithm, and not the variance.
    log_variance = terms.log_variance(concordant, ratio)
    if reference == outcome:
        ratio = 1 / ratio
    interval = effects.of_ratio(ratio, log_variance, confidence)
    level = 1 - reference
    labelled = contrasts.labelled(
        run.question, table, level, reference, outcome, [("odds_ratio", interval, False)]
    )
    # Few and small sites leave out the terms for homogeneity, including their number of strata.
    if not terms.strata:
        run.warn(_ROUGH(error=ROUGH_NOISE))
    fields = {"odds_ratio": ratio, "effects": tuple(labelled)}
    if terms.strata and math.isnan(terms.sparseness):
        run.warn(_SPARSENESS_WITHHELD())
        return fields
    test = contrasts.stratified_name(run, table, by_site=True)
    return fields | {"homogeneity": contrasts.homogeneity(terms, test, run)}


def _warn_of_small_strata(run: FinishedRun) -> None:
    # The warning is about all that was opened, which includes other analyses' tables.
    for values in run.opened.values(CmhValues):
        totals = np.append(values.rows, values.columns)
        if ((totals > 0) & (totals < _SMALL_TOTAL)).any():
            run.warn(_SMALL_STRATA())
            return


def _of_cells(
    table: Table, run: FinishedRun, contrast: Contrast, confidence: float
) -> StratifiedTable:
    """Measure a table whose strata were opened cell by cell."""
    stack, is_withheld = _opened_stack(table, run)
    if is_withheld:
        return replace(StratifiedTable.of_stack(np.zeros_like(stack)), is_withheld=True)

    pooled = stack.sum(axis=0)
    filled = stack[:, pooled.any(axis=1)][:, :, pooled.any(axis=0)]
    estimates: dict[str, Any] = {
        "strata": _labelled_strata(run.question, table, filled),
        "table": _details(stack),
        "effects": contrast.effects(
            run, table, stack, contrasts.common_odds_ratio(confidence, run)
        ),
    }
    if filled.shape[1:] == (2, 2):
        concordant, discordant = mantel_haenszel.diagonals(filled).tolist()
        if concordant and discordant:
            ratio = concordant / discordant
            terms = mantel_haenszel.odds_terms(filled, ratio)
            test = contrasts.stratified_name(run, table, by_site=False)
            estimates["homogeneity"] = contrasts.homogeneity(terms, test, run)
            # The effect, if there is one, is this ratio in the direction that the analyst chose.
            directed = estimates["effects"]
            estimates["odds_ratio"] = directed[0].estimate if directed else ratio
    return StratifiedTable.of_stack(stack, **estimates)


def _opened_stack(table: Table, run: FinishedRun) -> tuple[Counts, bool]:
    """Return the strata's counts, without any merged row, and whether some row is withheld."""
    if run.holds(SuppressedCounts):
        suppressed = run.value(SuppressedCounts, table)
        return suppressed.counts[:, :-1], bool(suppressed.withheld.any())
    return run.value(PooledCounts, table).counts, False


def _labelled_strata(question: Question, table: Table, stack: Counts) -> tuple[Stratum, ...]:
    """Return each stratum that has records, with its level of each stratifying column."""
    labels = [question.variables[axis].labels for axis in table[:-2]]
    return tuple(
        Stratum(levels, tuple(map(tuple, counts.tolist())))
        for levels, counts in zip(product(*labels), stack, strict=True)
        if counts.any()
    )


def _details(stack: Counts) -> TableDetails:
    """Return the pooled table, with its residuals from independence within the strata.

    A residual is (v - E) / √W, where E and W sum the cell's hypergeometric mean and variance over
    the strata. With totals r and c and n records, a stratum adds r c (1 - r/n)(1 - c/n) / (n - 1)
    to W. A cell that cannot vary has the residual 0.
    """
    rows = stack.sum(axis=2)
    columns = stack.sum(axis=1)
    pooled = stack.sum(axis=0)
    n = np.maximum(rows.sum(axis=1, keepdims=True), 1.0)
    row_factors = rows * (1 - rows / n) / np.maximum(n - 1, 1)
    column_factors = columns * (1 - columns / n)
    variances = row_factors.T @ column_factors
    deviations = pooled - mantel_haenszel.expected(rows, columns)
    residuals = deviations / np.sqrt(np.where(variances, variances, np.inf))
    filled = np.ix_(pooled.any(axis=1), pooled.any(axis=0))
    return TableDetails.of(pooled[filled], residuals[filled])
