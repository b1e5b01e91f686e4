"""How many records each table left out: those of all files, less the table's own.

Under `min_cell`, the number of all records is withheld if some table left out only a few. That
itself bounds it. With k = 5 and tables of 301 and 260 records, it is from 302 to 305, so the second
table is still known to have left out 42 to 45.
"""

from collections.abc import Sequence

from fedchi2_flwr.releases.catalog import SealedCurves, SealedModel, SealedQuantiles
from fedchi2_flwr.releases.data_checks import CheckResults
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.sealed_total import record_sets
from fedchi2_flwr.results.finding import RecordBounds
from fedchi2_flwr.results.kinds import (
    AnalysisResult,
    RegressionResult,
    SurvivalResult,
    Table1Result,
)


def added_to(
    results: Sequence[AnalysisResult], checks: CheckResults, plan: Plan
) -> list[AnalysisResult]:
    """Return a study's results with the number of records left out, or its bounds, if known."""
    if checks.records is not None:
        return [result.with_excluded(checks.records) for result in results]
    # In a study with models, each of those makes the comparison, for itself.
    is_bounded = [checks.few_left_out or _withholds_left_out(result) for result in results]
    if not any(is_bounded):
        return list(results)
    counted = [n for result in results for n in result.records_counted]
    on_complete_records = SealedModel | SealedQuantiles | SealedCurves
    if not all(isinstance(release, on_complete_records) for release in plan.programs):
        # Another program's n can be rounded, or cover only some of its complete records.
        counted.append(None)
    least_open = least_open_count(plan.min_cell) if checks.few_left_out else plan.min_cell
    bounds = bounds_on_records(counted, least_open)
    if bounds[1] is None:
        bounds = bounds[0], _most_beside_table1(results, plan, least_open)
    return [
        result.with_excluded_bounds(bounds) if has_bounds else result
        for result, has_bounds in zip(results, is_bounded, strict=True)
    ]


def _most_beside_table1(
    results: Sequence[AnalysisResult], plan: Plan, least_open: int
) -> int | None:
    """Bound all records by a Table 1's n, if every analysis needs the column of its groups."""
    sets = record_sets(plan)
    needed_by_all = set.intersection(*(set(each.places) for each in sets))
    names = {plan.question.variables[place].name for place in needed_by_all}
    for result in results:
        if isinstance(result, Table1Result) and result.y in names and result.n is not None:
            return result.n + least_open - 1
    return None


def _withholds_left_out(result: AnalysisResult) -> bool:
    if isinstance(result, SurvivalResult):
        return result.excluded_is_small or bool(result.model and result.model.excluded_is_small)
    return isinstance(result, RegressionResult) and result.excluded_is_small


def bounds_on_records(counted: Sequence[int | None], min_cell: int) -> RecordBounds:
    """Bound the number of all records, given that it is a few above that of one of the tables.

    >>> bounds_on_records([301, 260], 5), bounds_on_records([301, 299], 5)
    ((302, 305), (301, 305))

    A table whose n is withheld may be that one, and may be the largest.

    >>> bounds_on_records([301, None], 5)
    (301, None)
    """
    known = [n for n in counted if n is not None]
    largest = max(known, default=0)
    if len(known) < len(counted):
        return largest, None
    may_be_complete = any(0 < largest - n < min_cell for n in known)
    least = largest if may_be_complete else largest + 1
    return least, largest + min_cell - 1
