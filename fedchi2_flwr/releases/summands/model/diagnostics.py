"""Yes-or-no verdicts on whether a fit's standard errors can be trusted. None withholds anything."""

import math

import numpy as np

from fedchi2_flwr.releases.summands.model.design import is_indicator
from fedchi2_flwr.releases.summands.model.site_sums import StepRequest
from fedchi2_flwr.secagg.calculator.program import Check, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate
from fedchi2_flwr.stats.tables import Reals

# Counts that vary this much more than Poisson's bring a 95% interval's coverage down to 93%.
_MOST_DISPERSION = 1.15
# With m records a site, a z is too large by about √(m / (m - 1)). At 10, a test at 5% errs in 6.3%.
FEWEST_RECORDS_A_SITE = 10
# With residuals of skewness g, the test of a column of skewness h in n records misses a level of 5%
# by about 0.2 g² h² / n. For a rare level of m records, h² / n is 1 / m. For equal groups it is 0.
_MOST_SQUARED_SKEWNESS = 0.1
# The checked margins lie below this.
_LARGEST = 2.0**44
_TOLERANCE = _LARGEST / 2**60


class Diagnostics:
    """The checks that suit a fit, in its last stage. `FittedModel` explains their verdicts."""

    def __init__(self, stage: Stage, request: StepRequest, inverse: Sealed) -> None:
        self._stage = stage
        self._request = request
        parts = request.totals.parts
        self._dispersion = self._check_dispersion(inverse) if request.checks_dispersion else []
        self._skewness = self._check_skewness() if "cubed residuals" in parts else []
        self._sites = self._check_sites() if "information per record of its site" in parts else []

    @property
    def is_overdispersed(self) -> bool:
        """Whether the counts vary too much, overall or where they bear on some coefficient."""
        return _any_failed(self._dispersion)

    @property
    def is_too_skewed(self) -> bool:
        """Whether the residuals are too skewed for some coefficient's robust error."""
        return _any_failed(self._skewness)

    @property
    def rests_on_small_sites(self) -> bool:
        """Whether the sites are too small, on an average by some column's information."""
        return _any_failed(self._sites)

    def _check_dispersion(self, inverse: Sealed) -> list[Check]:
        """Set the sandwich against Poisson's variance. Each bound leaves room for chance."""
        request = self._request
        look = request.look
        # The relative variance of one record's squared residual.
        of_one = 2 + look.n / (look.events or 1)
        overall = request.totals["squared residuals"] * (look.n / look.residual_dof)
        most_overall: Sealed | float = _MOST_DISPERSION + 1.5 * math.sqrt(
            of_one / look.residual_dof
        )
        if look.bounds:
            # The squares were divided by the public events, which are only rough.
            most_overall = most_overall / (look.events or 1) * look.exact_events
        sandwich = ((inverse @ request.matrix("score products")) * inverse.T).sum(axis=1)
        most = _MOST_DISPERSION + 2.5 * np.sqrt(of_one / self._records_behind())
        return [
            self._check_not_negative(most_overall - overall),
            self._check_not_negative(most * inverse.diagonal() - sandwich),
        ]

    def _check_skewness(self) -> list[Check]:
        request = self._request
        totals = request.totals
        information = request.matrix("information")
        squares = information.diagonal()
        cubes = totals["cubed columns"]
        if request.design.model.by_site:
            moments = [(squares, cubes)]
        else:
            # The columns are only roughly centred. The intercept's row has their means.
            moments = [_central_moments(information[0, 1:], squares[1:], cubes[1:])]
        if request.references:
            powers = totals["powers of references"]
            moments.append(_central_moments(powers[0], powers[1], powers[2]))
        second = concatenate([own for own, _ in moments]) * totals["squared residuals"]
        third = concatenate([own for _, own in moments]) * totals["cubed residuals"]
        most = _MOST_SQUARED_SKEWNESS * request.look.n
        margin = most * (second * second * second) - third * third
        # An empty level has a margin of just 0, and must pass.
        return [self._check_not_negative(margin + 2 * _TOLERANCE)]

    def _check_sites(self) -> list[Check]:
        information = self._request.matrix("information").diagonal()
        per_record = self._request.totals["information per record of its site"]
        # Sites of just that size must pass.
        return [self._check_not_negative(information - (FEWEST_RECORDS_A_SITE - 0.5) * per_record)]

    def _records_behind(self) -> Reals:
        """Guess how many records each coefficient rests on, from its column's rough scale."""
        look = self._request.look
        is_level = list(map(is_indicator, look.columns))
        return np.asarray(look.n * np.where(is_level, np.square(look.scale.spreads), 1 / 3))

    def _check_not_negative(self, margin: Sealed) -> Check:
        return self._stage.check(margin, 0, _LARGEST, tolerance=_TOLERANCE)


def _central_moments(means: Sealed, squares: Sealed, cubes: Sealed) -> tuple[Sealed, Sealed]:
    """Return the second and third moments about the means, from those about 0."""
    squared_means = means * means
    return squares - squared_means, cubes - means * (3 * squares - 2 * squared_means)


def _any_failed(checks: list[Check]) -> bool:
    return not all(check.all_passed for check in checks)
