"""From a model's opened estimates and standard errors to its intervals and Wald tests.

A coefficient b with the error s has the interval b ± q·s, and the statistic b / s. A linear model
refers that to t with the residual degrees of freedom, and a column's χ² statistic, divided by its
number of coefficients, to F. The other families use the normal distribution and χ².
"""

from collections.abc import Iterator
from dataclasses import replace

import scipy

from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.releases.summands.model.estimates import (
    DesignColumn,
    FittedModel,
    TermStatistic,
)
from fedchi2_flwr.releases.summands.model.specification import Model, Term
from fedchi2_flwr.results.coefficients import (
    INTERCEPT_NAME,
    Coefficient,
    ColumnTest,
    HazardsTest,
    ModelMeasure,
)
from fedchi2_flwr.results.kinds import RegressionResult
from fedchi2_flwr.study.labels import as_written
from fedchi2_flwr.study.question import Question

# At this ratio of two intervals' widths, a p-value near 0.05 differs by about a tenth.
_NOTABLY_WIDER = 1.02


def without_estimates(
    analysis: str, model: Model, run: FinishedRun, confidence: float
) -> RegressionResult:
    """Return the result as far as it follows from the model alone."""
    question = run.question
    outcome = question.variables[model.outcome]
    event = model.event_level(question)
    labels = [] if event is None else list(map(as_written, outcome.labels))
    exposure = None if model.exposure is None else question.variables[model.exposure].name
    return RegressionResult(
        analysis=analysis,
        method=run.opened.release.method,
        family=model.family,
        y=outcome.name,
        event=None if event is None else labels[event],
        non_events=tuple(label for level, label in enumerate(labels) if level != event),
        columns=tuple(term_name(term, question) for term in model.terms if len(term) == 1),
        interactions=tuple(term_name(term, question) for term in model.terms if len(term) > 1),
        exposure=exposure,
        time=None if model.time is None else question.variables[model.time].name,
        stratified_by=("site",) if model.by_site else (),
        robust=model.robust,
        confidence=confidence,
    )


def with_estimates(
    result: RegressionResult, fit: FittedModel, model: Model, question: Question
) -> RegressionResult:
    """Add all that the fit gives."""
    dof = fit.residual_dof if model.family == "linear" else None
    references = {}
    for place, level in fit.references.items():
        variable = question.variables[place]
        references[variable.name] = as_written(variable.labels[level])
    result = replace(
        result,
        measure=_measure(fit, model),
        coefficients=tuple(
            _coefficient(
                term_name(column.term, question),
                level_name(column, question),
                (estimate, se),
                result.confidence,
                dof,
            )
            for column, estimate, se in fit.estimates
        ),
        tests=tuple(_column_test(test, question, dof) for test in fit.tests),
        references=references,
        sites_with_records=fit.sites,
        robust=fit.is_robust,
        residual_sd=fit.residual_sd,
        steps=fit.steps,
    )
    if fit.hazards_tests:
        *of_terms, overall = (_hazards_test(test, question) for test in fit.hazards_tests)
        result = replace(
            result, proportional_hazards=tuple(of_terms), proportional_hazards_overall=overall
        )
    if fit.bounds:
        # With centred numbers, the residual SD over the intercept's error is the root of a count.
        result = replace(result, events_bounds=fit.bounds.events, residual_sd=None)
        return with_bounds(result, fit.bounds.n)
    return replace(
        result,
        n=fit.n,
        events=fit.events,
        residual_dof=fit.residual_dof,
        excluded=fit.left_out,
        # Beside other analyses, `records_left_out` works out whether it is this model's.
        excluded_is_small=model.counts_left_out and fit.left_out is None,
    )


def with_bounds(result: RegressionResult, n_bounds: tuple[int, int]) -> RegressionResult:
    """Bound a hidden n. A linear model takes the largest p-values that fit."""
    parameters = len(result.coefficients) + (result.sites_with_records or 0)
    least, most = (max(n - parameters, 1) for n in n_bounds)
    result = replace(result, n_bounds=n_bounds, residual_dof_bounds=(least, most))
    if result.family != "linear":
        return result
    coefficients = (
        _coefficient(own.name, own.level, (own.estimate, own.se), result.confidence, least)
        for own in result.coefficients
    )
    tests = (_weakest_f_test(test, least, most) for test in result.tests)
    return replace(result, coefficients=tuple(coefficients), tests=tuple(tests))


def rests_on_dof_bound(result: RegressionResult) -> bool:
    """Say whether the most records that fit would give notably other intervals or p-values."""
    if result.family != "linear" or result.n_bounds is None:
        return False
    _, most = result.n_bounds
    best = with_bounds(result, (most, most))
    shown, narrowest = result.coefficients[0], best.coefficients[0]
    if shown.high - shown.low > _NOTABLY_WIDER * (narrowest.high - narrowest.low):
        return True
    # Even a slight difference matters if it decides a test.
    level = 1 - result.confidence
    pairs = zip(_pvalues(best), _pvalues(result), strict=True)
    return any(low < level <= high for low, high in pairs)


def _pvalues(result: RegressionResult) -> list[float]:
    tested = [test.pvalue for test in result.tests if test.pvalue is not None]
    return [effect.pvalue for effect in result.effects] + tested


def term_name(term: Term, question: Question) -> str:
    """Name a column, or an interaction as "a:b"."""
    return ":".join(question.variables[place].name for place in term) or INTERCEPT_NAME


def level_name(column: DesignColumn, question: Question) -> str | None:
    """Name a coefficient's level, or two as "x:y". A number has none."""
    labels = list(_labels(column, question))
    return ":".join(labels) if labels else None


def _labels(column: DesignColumn, question: Question) -> Iterator[str]:
    for place, level in zip(column.term, column.levels, strict=True):
        if level is not None:
            yield as_written(question.variables[place].labels[level])


def _measure(fit: FittedModel, model: Model) -> ModelMeasure:
    if model.family == "linear":
        return "difference"
    if model.family == "logistic":
        return "odds_ratio"
    if model.family == "cox":
        return "hazard_ratio"
    return "risk_ratio" if fit.is_binary and model.exposure is None else "rate_ratio"


def _coefficient(
    name: str, level: str | None, found: tuple[float, float], confidence: float, dof: int | None
) -> Coefficient:
    estimate, se = found
    tail = (1 - confidence) / 2
    statistic = abs(estimate) / se
    if dof is None:
        quantile = -float(scipy.special.ndtri(tail))
        pvalue = 2 * float(scipy.special.ndtr(-statistic))
    else:
        quantile = -float(scipy.special.stdtrit(dof, tail))
        pvalue = 2 * float(scipy.special.stdtr(dof, -statistic))
    margin = quantile * se
    return Coefficient(
        name=name,
        level=level,
        estimate=estimate,
        se=se,
        low=estimate - margin,
        high=estimate + margin,
        pvalue=pvalue,
    )


def _column_test(found: TermStatistic, question: Question, dof: int | None) -> ColumnTest:
    test = ColumnTest(
        name=term_name(found.term, question),
        statistic=found.statistic,
        dof=found.dof,
        denominator_dof=dof,
        pvalue=None,
    )
    if found.statistic is None:
        return test
    if dof is None:
        return replace(test, pvalue=float(scipy.special.chdtrc(found.dof, found.statistic)))
    return _f_test(replace(test, statistic=found.statistic / found.dof), dof)


def _hazards_test(found: TermStatistic, question: Question) -> HazardsTest:
    test = _column_test(found, question, dof=None)
    name = test.name if found.term else None
    return HazardsTest(name=name, statistic=test.statistic, dof=test.dof, pvalue=test.pvalue)


def _weakest_f_test(test: ColumnTest, least: int, most: int) -> ColumnTest:
    """Try all degrees of freedom, since a large p-value can grow with them, or peak between."""
    tests = (_f_test(test, dof) for dof in range(least, max(least, most) + 1))
    return max(tests, key=lambda own: own.pvalue or 0)


def _f_test(test: ColumnTest, dof: int) -> ColumnTest:
    pvalue = None
    if test.statistic is not None:
        pvalue = float(scipy.special.fdtrc(test.dof, dof, test.statistic))
    return replace(test, denominator_dof=dof, pvalue=pvalue)
