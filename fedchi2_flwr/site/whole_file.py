"""What a site says in the open under `min_cell`, where a subgroup may be one person.

The keepers check the tables, but not what is opened beside them. With `age >= 90`, which levels the
subgroup has would be one patient's record. So the checks on the data describe the whole file.

Whether a site refuses its records is still decided in the subgroup, which may exist to leave out
those that do not fit.
"""

from typing_extensions import override

from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.data_issues import DataIssue, IssueKind
from fedchi2_flwr.study.variables import Variable


class WholeFile(TypedFrame):
    """A frame in which every record counts and none is refused, for the checks on the data."""

    @property
    @override
    def weights(self) -> Counts:
        return self.records.weights

    @override
    def inspected_weights(self, variable: Variable) -> Counts:
        return self.weights

    @override
    def counted_levels(self, variable: Variable) -> Counts:
        return self.levels(variable)

    @property
    @override
    def issues(self) -> list[DataIssue]:
        issues = []
        for variable in self.question.definitions:
            is_computed = variable.formula and not variable.second_use_of
            if is_computed and self.weights[self._evaluated(variable).undefined].any():
                issues.append(DataIssue(IssueKind.UNDEFINED, variable.name))
            if variable.outside != "stop" and self._leaves_its_range(variable, self.weights):
                issues.append(DataIssue(IssueKind.OUTSIDE_RANGE, variable.name))
        return issues
