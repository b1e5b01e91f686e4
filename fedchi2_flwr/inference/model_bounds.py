"""The bounds on a model's hidden counts, narrowed by what the study's other results have opened.

The keepers' bounds are 16 apart. But if a Table 1 of 303 records says that 1 to 4 lack the
model's one incomplete column, the model has 299 to 302. Anyone could work that out from the result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedchi2_flwr.inference import wald
from fedchi2_flwr.notices import Template
from fedchi2_flwr.results.finding import RecordBounds
from fedchi2_flwr.results.kinds import (
    AnalysisResult,
    RegressionResult,
    SurvivalResult,
    Table1Result,
)
from fedchi2_flwr.stats.count_bounds import Bounds

# These have every record with a value in all of their columns.
_OnCompleteRecords = RegressionResult | SurvivalResult

_DOF_IS_A_RANGE = Template(
    "model-dof-range",
    "The model of {column!r} has from {least:,} to {most:,} degrees of freedom, since its number "
    "of records is hidden. Its p-values are upper bounds, and its intervals the widest that fit. "
    "For exact ones, give all analyses the same records with `where`.",
)


def narrowed(results: Sequence[AnalysisResult]) -> list[AnalysisResult]:
    """Return a study's results, with the narrowest bounds that follow for each model."""
    narrowest: list[AnalysisResult] = []
    for result in results:
        others = [other for other in results if other.where == result.where]
        if isinstance(result, RegressionResult):
            narrowest.append(_narrowed(result, others))
        elif isinstance(result, SurvivalResult) and result.model:
            narrowest.append(replace(result, model=_narrowed(result.model, others)))
        else:
            narrowest.append(result)
    return narrowest


def _narrowed(model: RegressionResult, others: Sequence[AnalysisResult]) -> RegressionResult:
    if model.n_bounds is None:
        return model
    n_bounds = _within(model.n_bounds, list(_on_records(model, others)))
    events_bounds = model.events_bounds
    if events_bounds:
        events_bounds = _within(events_bounds, [(0, n_bounds[1]), *_on_events(model, others)])
    model = wald.with_bounds(replace(model, events_bounds=events_bounds), n_bounds)
    if not (model.residual_dof_bounds and wald.rests_on_dof_bound(model)):
        return model
    least, most = model.residual_dof_bounds
    notice = _DOF_IS_A_RANGE(column=model.y, least=least, most=most)
    return replace(model, pvalues_are_bounds=True).with_notices([notice])


def _on_records(
    model: RegressionResult, others: Sequence[AnalysisResult]
) -> Iterator[RecordBounds]:
    for other in others:
        if isinstance(other, Table1Result) and other.n is not None:
            by_group = [_in_group(model, other, group) for group in range(len(other.groups))]
            least, most = map(sum, zip(*by_group, strict=True))
            # Otherwise the model can have records that are in no group.
            yield least, most if other.y in _columns(model) else None
        elif isinstance(other, _OnCompleteRecords) and _columns(other) <= _columns(model):
            yield 0, other.n


def _on_events(model: RegressionResult, others: Sequence[AnalysisResult]) -> Iterator[RecordBounds]:
    for other in others:
        if isinstance(other, Table1Result) and other.n is not None:
            if other.y == model.y and model.event in other.groups:
                yield _in_group(model, other, other.groups.index(model.event))
        elif isinstance(other, _OnCompleteRecords):
            has_same_event = (other.y, other.event) == (model.y, model.event)
            if has_same_event and _columns(other) <= _columns(model):
                yield 0, other.events


def _in_group(model: RegressionResult, table: Table1Result, group: int) -> Bounds:
    """Bound the model's records in one group. Its columns' missing values overlap, or do not."""
    size = table.group_sizes[group] or 0
    known = {row.name: row.missing_bounds[group] for row in table.rows if row.missing_bounds}
    missing = [known.get(name, (0, size)) for name in _columns(model) - {table.y}]
    least = size - sum(most for _, most in missing)
    return max(least, 0), size - max(least for least, _ in missing)


def _columns(model: _OnCompleteRecords) -> set[str]:
    if isinstance(model, SurvivalResult):
        return set(filter(None, (model.time, model.y, model.x)))
    return set(filter(None, (model.y, *model.columns, model.exposure, model.time)))


def _within(bounds: Bounds, others: Sequence[RecordBounds]) -> Bounds:
    every = [bounds, *others]
    return max(least for least, _ in every), min(most for _, most in every if most is not None)
