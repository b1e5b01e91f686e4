"""One party of the log-rank test of two groups in MPyC, written in two ways.

Both use MPyC's vectorised arrays and a threshold of one. Only the statistic is opened. They work
out no curve and check no count.

- `by_division` uses fixed point, and a single division for each day, with no comparison. The series
  of `routines.reciprocal` takes twice as long here as MPyC's own division.
- `by_table` avoids fixed point, whose rounding is most of that cost. A risk set has one of a few
  hundred sizes, so a polynomial through all of them gives its reciprocal. That is the cheapest way
  we found for so few records, but its work grows with their number.
"""

import asyncio
import functools
import json
import math
import os
import time
from typing import Any

import numpy as np
from mpyc.runtime import mpc

# The pairs among 227 records take 17 bits with their sign, and the rest give four decimals.
BITS = 48
FRACTION_BITS = 31
# What stands for 1 in a table of reciprocals.
ONE = 2**44


async def main() -> None:
    """Take part in one small test and then in the timed one, and print what that used."""
    # Records and events, by party, group and day. Like ours, the test may know the total.
    histograms = np.load(os.environ["HISTOGRAMS"])
    n = int(histograms[:, 0].sum())
    ways = {"division": by_division, "table": functools.partial(by_table, most=n)}
    log_rank: Any = ways[os.environ["WAY"]]
    # MPyC would listen on every interface.
    loop: Any = asyncio.get_running_loop()
    loop.create_server = functools.partial(loop.create_server, host="127.0.0.1")
    await mpc.start()
    await log_rank(np.ones((2, 2, 3), int))
    start = time.thread_time()
    statistic = await log_rank(histograms[mpc.pid])
    seconds = time.thread_time() - start
    await mpc.shutdown()
    print(json.dumps({"CPU s": seconds, "statistic": statistic}))


async def by_division(histogram: Any) -> float:
    """Return U² / V for the parties' pooled histogram."""
    fixed = mpc.SecFxp(BITS, FRACTION_BITS)
    (first, second), events = _pooled(fixed.array(_risk_sets(histogram), integral=True))
    at_risk = first + second
    all_events = events[0] + events[1]
    # Where fewer than two are at risk this means nothing, and it is multiplied by 0.
    per_pair = 1 / (at_risk * (at_risk - 1))
    deviation = ((events[0] * at_risk - all_events * first) * (at_risk - 1)) @ per_pair
    share = (first * (at_risk - 1)) * per_pair
    variance = share @ ((all_events * (at_risk - all_events) * second) * per_pair)
    return float(await mpc.output(deviation * deviation / variance))


async def by_table(histogram: Any, most: int) -> float:
    """Return U² / V for the parties' pooled histogram, which has at most `most` records."""
    whole = mpc.SecInt(60)
    (first, second), events = _pooled(whole.array(_risk_sets(histogram)))
    at_risk = first + second
    all_events = events[0] + events[1]
    sizes = range(2, most + 1)
    tables = [[ONE // r for r in sizes], [ONE // (r * r * (r - 1)) for r in sizes]]
    polynomials = [_through([0, 0, *table], whole.field.modulus) for table in tables]
    per_record, weight = _evaluated(polynomials, at_risk)
    deviation = (events[0] * at_risk - all_events * first) @ per_record
    variance = (first * second * (all_events * (at_risk - all_events))) @ weight
    u, v = (own / ONE for own in mpc.convert([deviation, variance], mpc.SecFxp(120, 60)))
    return float(await mpc.output(u * u / v))


def _risk_sets(histogram: Any) -> Any:
    records, events = histogram
    return np.array([np.cumsum(records[:, ::-1], axis=1)[:, ::-1], events])


def _pooled(own: Any) -> Any:
    return functools.reduce(np.add, mpc.input(own))


def _through(values: list[int], prime: int) -> Any:
    """Return the coefficients of the polynomial with these values at 0, 1, 2 …, as Newton did."""
    differences = np.array(values, object)
    for order in range(1, len(values)):
        differences[order:] = np.diff(differences[order - 1 :]) * pow(order, -1, prime) % prime
    coefficients = np.zeros(len(values), object)
    for place in reversed(range(len(values))):
        shifted = np.append(differences[place : place + 1], coefficients[:-1])
        coefficients = (shifted - place * coefficients) % prime
    return coefficients


def _evaluated(polynomials: list[Any], x: Any) -> Any:
    """Evaluate polynomials with 2 √degree secure products, as Paterson and Stockmeyer do."""
    side = math.isqrt(len(polynomials[0])) + 1
    *small_powers, stride = _powers(x, side + 1)
    coefficients = np.array([np.append(own, [0] * (side**2 - len(own))) for own in polynomials])
    pieces = coefficients.reshape(-1, side) @ np.stack(small_powers)
    by_day = np.transpose(pieces.reshape(len(polynomials), side, -1), (2, 0, 1))
    large_powers = np.transpose(np.stack(_powers(stride, side)))
    return np.transpose((by_day @ large_powers[:, :, None])[:, :, 0])


def _powers(x: Any, count: int) -> list[Any]:
    powers = [type(x)(np.ones(x.shape, object)), x]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return powers


if __name__ == "__main__":
    mpc.run(main())
