"""Which records the checks on the data describe under `min_cell`.

The keepers check the tables, but not what is opened beside them. With `age >= 90`, which levels the
subgroup has would be one patient's record. So a column is described in the whole file.

What a formula or a range does cannot be, since the analyst chooses those, and could aim them at a
record outside the approved subgroup. It is told of the subgroup, unless the site has fewer than k
records there.

Whether a site refuses its records is always decided in the subgroup, which may exist to leave out
those that do not fit.
"""

import numpy as np
from typing_extensions import override

from fedchi2_flwr.reading.records import Records
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.data_issues import DataIssue
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable


class WholeFile(TypedFrame):
    """A frame for the checks on the data, in which every record counts."""

    def __init__(self, records: Records, question: Question, min_cell: int) -> None:
        super().__init__(records, question)
        self._subgroup_is_small = bool(super().weights.sum() < min_cell)

    @property
    @override
    def weights(self) -> Counts:
        return self.records.weights

    @override
    def counted_levels(self, variable: Variable) -> Counts:
        # A value outside the subgroup need not fit a level.
        return self.levels(variable)

    @override
    def inspected_weights(self, variable: Variable) -> Counts:
        is_computed = self.question.first_use(variable).formula is not None
        if is_computed and self._subgroup_is_small:
            return np.zeros_like(self.weights)
        return super().inspected_weights(variable)

    @property
    @override
    def issues(self) -> list[DataIssue]:
        return [] if self._subgroup_is_small else super().issues
