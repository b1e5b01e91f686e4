"""The protection that opens only weighted sums of squares of a total."""

from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import override

from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.composition import Protection, Summand
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.secagg.squaring import Form
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import SiteCounts

STATISTIC = Template("statistic", "the statistic, to within {resolution:g}", brief="the statistic")


@dataclass(frozen=True, kw_only=True)
class SealedSummand(Summand):
    """A statistic that is a weighted sum of squares. `decode` finds it in `total.squares`."""

    # How finely the server learns the statistic.
    resolution: float

    @property
    @override
    def precision(self) -> float:
        return self.resolution

    def layout(self, scope: Scope) -> Layout:
        """Return how many values have their total opened, and how many stay sealed."""
        raise NotImplementedError

    def vectors(self, scope: Scope, site: SiteCounts) -> Vectors:
        """Return one site's plain values and its sealed ones."""
        raise NotImplementedError

    def form(self, scope: Scope, plain: Counts) -> Form:
        """Derive the weights of the squares, and the steps of their sums, from the plain total."""
        raise NotImplementedError


class SealedSum(Protection, frozen=True):
    """Keep the summand's sealed part hidden, and have the keepers open its form."""

    opens_squares: ClassVar[bool] = True

    summand: SealedSummand

    @override
    def layout(self, scope: Scope) -> Layout:
        return self.summand.layout(scope)

    @override
    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        return self.summand.vectors(scope, site)

    @override
    def form(self, scope: Scope, plain: Counts) -> Form:
        return self.summand.form(scope, plain)
