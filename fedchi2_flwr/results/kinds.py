"""Every kind of result in one place, and how stored JSON finds its kind again."""

import json
from typing import Any, get_args

import msgspec

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.results.base import RESULT_FORMAT
from fedchi2_flwr.results.batch_result import BatchResult
from fedchi2_flwr.results.chi2_result import Chi2Result
from fedchi2_flwr.results.noisy_table1 import NoisyTable1Result
from fedchi2_flwr.results.regression_result import RegressionResult
from fedchi2_flwr.results.run_record import RunRecord, run_fields
from fedchi2_flwr.results.study_result import AnalysisResult, StudyResult
from fedchi2_flwr.results.survival_result import SurvivalResult
from fedchi2_flwr.results.table1_result import Table1Result
from fedchi2_flwr.study.toml_files import check_nesting

__all__ = [
    "AnalysisResult",
    "AnyResult",
    "BatchResult",
    "Chi2Result",
    "RegressionResult",
    "StudyResult",
    "SurvivalResult",
    "Table1Result",
    "result_from_json",
]

AnyResult = AnalysisResult | StudyResult

_KINDS: dict[str, type[AnalysisResult]] = {cls.kind: cls for cls in get_args(AnalysisResult)}


def result_from_json(text: str | bytes) -> AnyResult:
    """Read back what `to_json`, `--json` or `--output` wrote, in this or an earlier version.

    Parameters
    ----------
    text : str or bytes
        One JSON object.

    Returns
    -------
    Chi2Result, BatchResult, Table1Result, RegressionResult, SurvivalResult or StudyResult
        The result that was written.

    Raises
    ------
    InputError
        If the text is not a result, or is in a format that this version does not know.

    Examples
    --------
    >>> from fedchi2_flwr import chi2_contingency
    >>> result = chi2_contingency([[[8, 3], [4, 7]]] * 3)
    >>> result_from_json(result.to_json()) == result
    True
    """
    try:
        return _whole_result(json.loads(text))
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"not a fedchi2 result: {error}") from None


def _whole_result(stored: dict[str, Any]) -> AnyResult:
    if stored["format"] != RESULT_FORMAT:
        raise InputError(
            f"this version reads result format {RESULT_FORMAT}, not {stored['format']!r}"
        )
    # Only these two fields have no fixed shape.
    for part in (stored, *stored.get("results", ())):
        check_nesting([part.get("study"), part.get("notices")], "the result")
    if stored["kind"] != StudyResult.kind:
        return _analysis_result(stored)
    results = tuple(map(_analysis_result, stored["results"]))
    if not results:
        raise InputError("not a fedchi2 result: the study has no analyses")
    return StudyResult(results=results, **run_fields(msgspec.convert(stored, RunRecord)))


def _analysis_result(stored: dict[str, Any]) -> AnalysisResult:
    if stored["kind"] not in _KINDS:
        raise InputError(f"this version cannot read a result of kind {stored['kind']!r:.60}")
    if stored["kind"] == Table1Result.kind and "noise" in stored:
        return NoisyTable1Result.from_dict(stored)
    return _KINDS[stored["kind"]].from_dict(stored)
