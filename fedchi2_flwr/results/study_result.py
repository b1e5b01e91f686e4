"""The result of a study with several analyses, and the kinds of result that it can hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, TypeVar

from typing_extensions import override

from fedchi2_flwr.notices import briefs
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.results.base import Result
from fedchi2_flwr.results.batch_result import BatchResult
from fedchi2_flwr.results.chi2_result import Chi2Result
from fedchi2_flwr.results.finding import Finding, Wording
from fedchi2_flwr.results.regression_result import RegressionResult
from fedchi2_flwr.results.run_record import run_fields
from fedchi2_flwr.results.survival_result import SurvivalResult
from fedchi2_flwr.results.table1_result import Table1Result

# Every kind of result that one analysis can give. Stored JSON is read by this list.
AnalysisResult = Chi2Result | BatchResult | Table1Result | RegressionResult | SurvivalResult

_Item = TypeVar("_Item")


@dataclass(frozen=True, kw_only=True, repr=False)
class StudyResult(Result):
    """The result of a study with several analyses, which shared their secure sums.

    Attributes
    ----------
    results
        The result of each analysis, in the study's order. No p-value is
        adjusted for the other analyses.
    """

    kind: ClassVar[str] = "study"

    results: tuple[AnalysisResult, ...]

    @classmethod
    def of(cls, results: Sequence[AnalysisResult]) -> "StudyResult":
        """Gather results of one run. Its warnings and its disclosure are those of all of them."""
        excluded = {result.excluded for result in results}
        bounds = {result.excluded_bounds for result in results}
        disclosure = _each_once(result.disclosure.splitlines() for result in results)
        gathered: dict[str, Any] = {
            "analysis": "study",
            "method": ", ".join(dict.fromkeys(result.method for result in results)),
            "warnings": _each_once(result.warnings for result in results),
            "notices": _each_once(result.notices for result in results),
            "notes": _each_once(result.notes for result in results),
            "excluded": excluded.pop() if len(excluded) == 1 else None,
            "excluded_bounds": bounds.pop() if len(bounds) == 1 else None,
            "summary": " ".join(_each_once(map(_summary_pieces, results))),
            "stratified_by": (),
            "definitions": _each_once(result.definitions for result in results),
            "disclosure": "\n".join(disclosure),
            "wording": Wording(f"A study of {len(results)} analyses"),
        }
        return cls(results=tuple(results), **(run_fields(results[0]) | gathered))

    @property
    @override
    def parts(self) -> tuple[AnalysisResult, ...]:
        return self.results

    @property
    @override
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for result in self.results for finding in result.findings)

    @override
    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"results": [result.to_dict() for result in self.results]}

    @override
    def sheet_rows(self) -> list[SheetRow]:
        rows = []
        for result in self.results:
            # A row's own name, where it has one, takes the place of this one.
            origin = {"analysis": result.analysis, "name": result.findings[0].name}
            rows += [origin | row for row in result.rows_in_study()]
        return rows

    @override
    def appended_columns(self) -> list[SheetRow]:
        return [row for result in self.results for row in result.appended_in_study()]


def _each_once(groups: Iterable[Iterable[_Item]]) -> tuple[_Item, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(groups)))


def _summary_pieces(result: Result) -> list[str]:
    """Return the line that the run's results all share, and what this one's notices added to it.

    A summary that was stored in other words than today's is kept whole.
    """
    added = briefs(result.notices)
    ending = "".join(f" {brief}" for brief in added)
    if not result.summary.endswith(ending):
        return [result.summary]
    return [result.summary.removesuffix(ending), *added]
