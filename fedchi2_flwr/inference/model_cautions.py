"""Warnings about a model that was fitted, and whether its p-values can be trusted."""

from collections.abc import Iterator
from dataclasses import replace

from fedchi2_flwr.inference import cautions, wald
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.summands.model.diagnostics import FEWEST_RECORDS_A_SITE
from fedchi2_flwr.releases.summands.model.estimates import FittedModel
from fedchi2_flwr.releases.summands.model.specification import Model
from fedchi2_flwr.results.kinds import RegressionResult
from fedchi2_flwr.study.question import Question

# Events per coefficient: below the first, estimates lean away from 0. Below the second, Wald's
# intervals lose their coverage too.
_ENOUGH_EVENTS = 10
_FEWEST_EVENTS = 5
# The sandwich is made of residuals, and each coefficient takes about one record's worth of them.
_FEWEST_RECORDS_FOR_ROBUST = 20
# A bias of this many standard errors brings a 95% interval's coverage down to 93%.
_NOTABLE_BIAS = 0.4

_OVERDISPERSED = Template(
    "model-overdispersed",
    "The counts in {column!r} vary more than Poisson's model assumes, so its intervals are too "
    "narrow and its p-values unreliable. Set `robust`.",
)
_FEW_EVENTS = Template(
    "model-few-events",
    "The model of {column!r} has {count:,} {counted} for {coefficients:,} coefficient(s). With "
    "fewer than {least} for each, {consequence}. Use fewer columns, or merge levels.",
)
_FEW_FOR_ROBUST = Template(
    "model-few-for-robust",
    "The model of {column!r} has robust errors and fewer than {least} records for each of its "
    "{coefficients:,} coefficients. Such errors are too small, so its p-values are unreliable. Use "
    "fewer columns, or {remedy}.",
)
_THIN_FOR_ROBUST = Template(
    "model-thin-for-robust",
    "In the model of {column!r}, a coefficient of {columns:list} rests mostly on a few records: a "
    "rare level, or numbers that lie far out. Robust errors need about 30, and are otherwise too "
    "small, so those p-values are unreliable. Merge rare levels, take a skewed number's logarithm "
    "by a formula, or {remedy}.",
)
_SKEWED = Template(
    "model-skewed",
    "The residuals of {column!r} are too skewed for the robust errors of a rare level or a skewed "
    "number in the model, so its p-values are unreliable. Take logarithms by a formula, or merge "
    "rare levels.",
)
_SMALL_SITES = Template(
    "model-small-sites",
    "The model of {column!r} rests mostly on sites with under {least} records, each with its own "
    "intercept. That makes {consequence}, so its p-values are unreliable. Leave out "
    "`stratify_by_site`, and adjust for a column of larger groups, such as the region.",
)
_BIASED_BY_SITES = Template(
    "model-biased-by-sites",
    "With an intercept for every {records:,.0f} records, the log odds ratios for {column!r} are "
    "about {share:.1%} too far from 0. For {columns:list} that is a notable share of the standard "
    "error, so the true value may lie a little nearer to no effect than the interval says.",
)
_ONE_AGAINST_OTHERS = Template(
    "model-event-chosen",
    "{column!r} has {count} levels. The model takes the last, {event!r}, as the event, against all "
    "the others together. Name the event with --outcome, or join levels with aliases or edges.",
)
_WITHOUT_RECORDS = Template(
    "model-empty-levels",
    "In the model of {column!r}, there is no coefficient for {empty:list}, since no record that "
    "bears on the fit is there.",
    informs=True,
)
_UNTESTED = Template(
    "model-untested",
    "In the model of {column!r}, there is no overall test of {columns:list}, since its "
    "coefficients' errors are too nearly dependent. Merge its rare levels.",
)
_HAZARDS_UNTESTED = Template(
    "model-hazards-untested",
    "In the model of {column!r}, there is no test of proportional hazards for {columns:list}. It "
    "needs events at different times{and_many}. The hazard ratios stand, as averages over time.",
)
_HAZARDS_UNDER_MIN_CELL = (
    ", and under min_cell it must not rest on a few records, as it does if a level is rare or a "
    "few events come far later than the rest. For those, end the follow-up earlier by formulas for "
    "the time and the event"
)


def with_cautions(
    result: RegressionResult, fit: FittedModel, model: Model, run: FinishedRun
) -> RegressionResult:
    """Give the run all warnings about the fit, and mark the result if it is not reliable."""
    doubts = list(_against_pvalues(result, fit, run.question))
    for notice in (
        *doubts,
        *_about_estimates(result, fit),
        *_about_levels(result, fit, model, run),
        *_about_hazards(result, run),
    ):
        run.warn(notice)
    has_empty_levels = any(len(column.term) == 1 for column in fit.without_records)
    cautions.warn_if_dropouts_show_levels(has_empty_levels, run)
    return replace(result, reliable=not doubts)


def _against_pvalues(
    result: RegressionResult, fit: FittedModel, question: Question
) -> Iterator[Notice]:
    """Yield each reason not to trust the p-values."""
    if fit.is_overdispersed:
        yield _OVERDISPERSED(column=result.y)
    if _events_per_coefficient(result, fit) < _FEWEST_EVENTS:
        yield _few_events(result, fit, _FEWEST_EVENTS, "its p-values are unreliable")
    coefficients = len(fit.estimates)
    # Risk ratios always have robust errors.
    is_forced = result.measure == "risk_ratio"
    remedy = "choose `family` 'logistic'" if is_forced else "leave out `robust`"
    if fit.is_robust and fit.n < _FEWEST_RECORDS_FOR_ROBUST * coefficients:
        least = _FEWEST_RECORDS_FOR_ROBUST
        yield _FEW_FOR_ROBUST(
            column=result.y, least=least, coefficients=coefficients, remedy=remedy
        )
    elif fit.thin_terms:
        names = [wald.term_name(term, question) for term in fit.thin_terms]
        yield _THIN_FOR_ROBUST(column=result.y, columns=names, remedy=remedy)
    if fit.is_too_skewed:
        yield _SKEWED(column=result.y)
    if fit.rests_on_small_sites:
        consequence = "its robust errors biased"
        if result.family == "logistic":
            consequence = "its odds ratios too far from 1"
        yield _SMALL_SITES(column=result.y, least=FEWEST_RECORDS_A_SITE, consequence=consequence)


def _about_estimates(result: RegressionResult, fit: FittedModel) -> Iterator[Notice]:
    """Yield the warnings of a bias that is too small to change what a test finds."""
    if _FEWEST_EVENTS <= _events_per_coefficient(result, fit) < _ENOUGH_EVENTS:
        yield _few_events(result, fit, _ENOUGH_EVENTS, "its ratios can be somewhat too far from 1")
    if result.family != "logistic" or not fit.sites:
        return
    records = fit.n / fit.sites
    if fit.rests_on_small_sites or records < 2:
        return
    share = 1 / (records - 1)
    biased = dict.fromkeys(
        effect.name
        for effect in result.effects
        if share * abs(effect.estimate) > _NOTABLE_BIAS * effect.se
    )
    if biased:
        yield _BIASED_BY_SITES(column=result.y, records=records, share=share, columns=list(biased))


def _about_levels(
    result: RegressionResult, fit: FittedModel, model: Model, run: FinishedRun
) -> Iterator[Notice]:
    if model.event is None and len(result.non_events) > 1:
        count = len(result.non_events) + 1
        yield _ONE_AGAINST_OTHERS(column=result.y, count=count, event=result.event)
    empty = [
        f"{wald.term_name(column.term, run.question)} = {wald.level_name(column, run.question)}"
        for column in fit.without_records
    ]
    if empty:
        yield _WITHOUT_RECORDS(column=result.y, empty=empty)
    if untested := [test.name for test in result.tests if test.pvalue is None]:
        yield _UNTESTED(column=result.y, columns=untested)


def _about_hazards(result: RegressionResult, run: FinishedRun) -> Iterator[Notice]:
    overall = result.proportional_hazards_overall
    if overall is None or overall.pvalue is not None:
        return
    untested = [test.name for test in result.proportional_hazards if test.pvalue is None]
    and_many = _HAZARDS_UNDER_MIN_CELL if run.common.protection.checks_cells else ""
    yield _HAZARDS_UNTESTED(
        column=result.y, columns=untested or [" + ".join(result.columns)], and_many=and_many
    )


def _scarce_outcomes(fit: FittedModel, result: RegressionResult) -> tuple[int, str]:
    """Return what limits the model: its events, or for odds its records without one if fewer."""
    events = fit.events or 0
    if result.family == "logistic" and fit.n - events < events:
        return fit.n - events, "record(s) without the event"
    return events, "event(s)"


def _events_per_coefficient(result: RegressionResult, fit: FittedModel) -> float:
    if result.family == "linear":
        return float("inf")
    count, _ = _scarce_outcomes(fit, result)
    return count / len(result.effects)


def _few_events(result: RegressionResult, fit: FittedModel, least: int, consequence: str) -> Notice:
    count, counted = _scarce_outcomes(fit, result)
    if fit.bounds:
        counted += ", give or take a few,"
    return _FEW_EVENTS(
        column=result.y,
        count=count,
        counted=counted,
        coefficients=len(result.effects),
        least=least,
        consequence=consequence,
    )
