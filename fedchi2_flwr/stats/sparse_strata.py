"""When χ² can be trusted for the stratified tests. Each rule reads only sums over the strata.

**The Cochran-Mantel-Haenszel test.** The pooled counts say little, because strata that hardly vary
fill a table without adding to the test. The variances do not have that fault. A stratum with n
records, a row total r and a column total c gives their cell the variance

    r (n - r) c (n - c) / (n² (n - 1)),

and W is the sum of that over the strata. The cell is a sum of independent coin tosses, so at worst
it is as skewed as a Poisson count of mean W. The p-value is reliable if both of these hold:

1. Every W, and the variance of every contrast of unit length, is at least `LEAST_VARIANCE`.
2. The harmonic mean of the W is at least `typical_variance_needed`. So one rare cell may pass among
   many full ones, but a table of rare cells may not.

Cells and contrasts that cannot vary at all are not tested, and do not count. All four cells of a
2×2 table have the same W, which is V, so there the rule is the one comparison in 2.

**Breslow and Day's test** has a term for each stratum, so summing does not help it. A stratum's
term has too heavy a tail by about γ², the squared skewness of its first cell, and too large a mean
by about 1 / (n - 1). The strata's *sparseness* is Σ γ² + `SIZE_WEIGHT` / (n - 1). It is weighed
against √dof, which is how the standard deviation of χ² grows: see `most_sparseness`.

The constants come from simulations under the null. docs/internals/statistics.md has the rates.
"""

import math

from fedchi2_flwr.stats.tables import Reals

LEAST_VARIANCE = 1.0
TYPICAL_VARIANCE = 4.0
# The continuity correction of a 2×2 table makes up for some skewness.
TYPICAL_VARIANCE_IF_CORRECTED = 2.0

SIZE_WEIGHT = 8.0
SPARSENESS_PER_ROOT_DOF = 1.25


def typical_variance_needed(is_corrected: bool) -> float:
    """Return the least harmonic mean of the cells' variances, with or without the correction."""
    return TYPICAL_VARIANCE_IF_CORRECTED if is_corrected else TYPICAL_VARIANCE


def varies_enough(least_variance: float, cell_variances: Reals, is_corrected: bool) -> bool:
    """Whether the Cochran-Mantel-Haenszel p-value is reliable, given the W that are above 0."""
    if least_variance < LEAST_VARIANCE:
        return False
    harmonic_mean = len(cell_variances) / float((1 / cell_variances).sum())
    return harmonic_mean >= typical_variance_needed(is_corrected)


def most_sparseness(dof: int) -> float:
    """Return the sparseness up to which Breslow and Day's p-value is reliable."""
    return SPARSENESS_PER_ROOT_DOF * math.sqrt(dof)
