"""The confidence interval of a Kaplan–Meier estimate."""

import math
from statistics import NormalDist

# Beyond this, e to the power of a number is no float.
_LARGEST_LOG = 700


def log_log_interval(
    survival: float, greenwood: float, confidence: float
) -> tuple[float, float] | None:
    """Return the interval that is symmetric in log(-log S), as R's `conf.type = "log-log"` does.

    `greenwood` is the variance of log S. Unlike a plain interval, this one stays within 0 and 1.
    A survival of 0 or 1 has none.

    One of three records has the event, so S = 2/3, and Greenwood's sum is 1 / (3 · 2):

    >>> [round(end, 4) for end in log_log_interval(2 / 3, 1 / 6, 0.95)]
    [0.0541, 0.9452]
    """
    if not 0 < survival < 1:
        return None
    z = -NormalDist().inv_cdf((1 - confidence) / 2)
    half_width = z * math.sqrt(greenwood) / -math.log(survival)
    power = math.exp(min(half_width, _LARGEST_LOG))
    return survival**power, survival ** (1 / power)
