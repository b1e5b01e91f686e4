"""The protection that ties a summand's noise to the site's secret."""

from collections.abc import Callable
from functools import partial

from typing_extensions import override

from fedchi2_flwr.releases.composition import Protection, Summand
from fedchi2_flwr.releases.protections.blurred.blur import Blur
from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import SiteCounts

# Starts the site's stream of noise for some of its counts.
BlurFor = Callable[[Counts], Blur]


class BlurredSummand(Summand):
    """Fractions of a site's counts, in fixed point. `decode` finds their total in `total.plain`.

    Only the summand knows how far each fraction may move, so it applies the noise itself.
    """

    def length(self, scope: Scope) -> int:
        """Return how many numbers each site adds."""
        raise NotImplementedError

    def blurred_values(self, scope: Scope, site: SiteCounts, blur_for: BlurFor) -> Counts:
        """Return one site's numbers, each fraction moved by the blur of the counts behind it."""
        raise NotImplementedError


class Blurred(Protection, frozen=True):
    """Add the summand with the site's own repeatable noise, and open the total.

    The release must be of `Kind.PER_SITE_SUMS`, so that a site supplies its secret.
    """

    summand: BlurredSummand

    @override
    def layout(self, scope: Scope) -> Layout:
        return Layout(self.summand.length(scope))

    @override
    def contribute(self, scope: Scope, site: SiteCounts) -> Vectors:
        return Vectors.of(self.summand.blurred_values(scope, site, partial(Blur, site.secret)))
