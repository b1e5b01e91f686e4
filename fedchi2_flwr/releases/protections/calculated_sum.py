"""The protection under which every sum stays sealed, and the keepers open a program's answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from typing_extensions import override

from fedchi2_flwr.releases.composition import Protection, Summand
from fedchi2_flwr.releases.scope import Scope, Subtotal
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.study.question import Question, SiteCounts

if TYPE_CHECKING:
    from fedchi2_flwr.secagg.calculator.program import Program

# Tests of thousands of strata were measured at 112 to 144 bytes for each cell.
_BYTES_OF_A_CELL = 150


@dataclass(frozen=True, kw_only=True)
class ProgramSummand(Summand):
    """An analysis that is a program for `secagg.calculator`.

    The `terms` of its sums are given the site's `SiteCounts`. Only those of the first sum may raise
    RecordsError: a later fault would depend on what was opened, and so tell of a single record.
    """

    # The most sums that the program can take. Sites set up keys for that many.
    most_sums: ClassVar[int] = 1

    # The least count above zero that the answer may rest on, or 0. The program checks that itself.
    min_cell: int

    @property
    def analyses(self) -> int:
        """How many analyses run side by side in the program, each to its own end."""
        return len(self.tables)

    def program(self, scope: Scope) -> "Program[Sequence[object]]":
        """Start the program. It ends with one typed value for each table.

        Sites run it too, so it must not raise for what was opened. It ends with a value that says
        why there is no answer.
        """
        raise NotImplementedError

    def keepers_bytes(self, question: Question) -> int:
        """Return about how much the program adds to a keeper's largest message."""
        return _BYTES_OF_A_CELL * sum(question.block(table).cells for table in self.tables)

    @override
    def decode(self, total: Subtotal) -> Sequence[object]:
        return total.outcome


class CalculatedSum(Protection, frozen=True):
    """Leave the summand to the round's calculation, whose values follow those of all releases."""

    summand: ProgramSummand

    @override
    def layout(self, scope: Scope) -> Layout:
        return Layout(0)

    @override
    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        return Vectors.zeros(Layout(0))
