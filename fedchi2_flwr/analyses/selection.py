"""Feature selection: a screening whose tests are ranked by their statistic."""

from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta, structs
from typing_extensions import override

from fedchi2_flwr.analyses.independence import TEST
from fedchi2_flwr.analyses.screening import Screening
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import BatchResult
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.question import Table
from fedchi2_flwr.study.settings import Section, Setting

_DEFAULT_K = 10
# Statistics without the keepers' rounding are equal if they differ by no more than this.
_ROUNDING = 1e-9


class Selection(Screening, frozen=True):
    """Select the k columns or terms with the largest χ² against the label -y."""

    name: ClassVar[str] = "select"
    asked_as: ClassVar[str] = "select"
    command: ClassVar[str] = "select"
    wording: ClassVar[Wording] = Wording("χ² feature selection", ranking="selection", test=TEST)

    k: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Setting(Section.METHOD, "How many features to select.", default=str(_DEFAULT_K)),
    ] = None

    @property
    @override
    def suits_a_ledger(self) -> bool:
        return False

    @override
    def tables(self, builder: PlanBuilder) -> tuple[Table, ...]:
        if self.shape is None and not self.y:
            raise InputError("name the columns, and with y the label to test them against")
        tables = super().tables(builder)
        features = self.shape[0] if self.shape else len(self.vocabulary) + len(self.columns)
        if self.k and self.k > features:
            raise InputError(f"k={self.k} is more than the {features:,} features")
        return tables

    @override
    def conclude(self, run: FinishedRun) -> BatchResult:
        # A ranking compares tables of all shapes, so 2×2 stays uncorrected. It needs no p-values,
        # so they are simulated only on request.
        result = self.tested(run, structs.replace(self.pvalues, correction=False), effort=0)
        ranking = _ranked(result.statistics, result.resolution or _ROUNDING)
        best = ranking[: self.k or _DEFAULT_K]
        return replace(result, selected=tuple(best))

    @override
    def row_name(self, x: str, y: str) -> str:
        return x


def _ranked(statistics: Reals, tolerance: float) -> list[int]:
    """Return the positions of the statistics from the largest down, without those that are NaN.

    Rounding errors must not choose among equals. So neighbours within `tolerance` of each other
    are a tie, and keep the order in which they were asked for:

    >>> _ranked(np.array([3.0, 7.0, np.nan, 7.00001]), tolerance=1e-4)
    [1, 3, 0]
    """
    descending = np.argsort(-statistics, kind="stable")
    descending = descending[~np.isnan(statistics[descending])]
    gaps = -np.diff(statistics[descending], prepend=np.inf)
    ranks = np.cumsum(gaps > tolerance)
    by_rank_then_position = np.lexsort((descending, ranks))
    positions: list[int] = descending[by_rank_then_position].tolist()
    return positions
