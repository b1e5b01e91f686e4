"""One party of the log-rank test of two groups in MPyC, as cheap as we could make it.

It uses MPyC's vectorised fixed-point arrays, a threshold of one, and a single division for each
day, with no comparison. Only the statistic is opened. It works out no curve and checks no count.
The series of `routines.reciprocal` takes twice as long here as MPyC's own division.
"""

import asyncio
import functools
import json
import os
import time
from typing import Any

import numpy as np
from mpyc.runtime import mpc

# The pairs among 227 records take 17 bits with their sign, and the rest give four decimals.
BITS = 48
FRACTION_BITS = 31


async def main() -> None:
    """Take part in one small test and then in the timed one, and print what that used."""
    # Records and events, by group and day.
    histogram = np.load(os.environ["HISTOGRAMS"])[mpc.pid]
    fixed = mpc.SecFxp(BITS, FRACTION_BITS)
    # MPyC would listen on every interface.
    loop: Any = asyncio.get_running_loop()
    loop.create_server = functools.partial(loop.create_server, host="127.0.0.1")
    await mpc.start()
    await log_rank(fixed, np.ones((2, 2, 3), int))
    start = time.thread_time()
    statistic = await log_rank(fixed, histogram)
    seconds = time.thread_time() - start
    await mpc.shutdown()
    print(json.dumps({"CPU s": seconds, "statistic": statistic}))


async def log_rank(fixed: Any, histogram: Any) -> float:
    """Return U² / V for the parties' pooled histogram."""
    records, events = histogram
    own = np.array([np.cumsum(records[:, ::-1], axis=1)[:, ::-1], events])
    pooled = functools.reduce(np.add, mpc.input(fixed.array(own, integral=True)))
    first, second = pooled[0, 0], pooled[0, 1]
    at_risk = first + second
    all_events = pooled[1, 0] + pooled[1, 1]
    # Where fewer than two are at risk this means nothing, and it is multiplied by 0.
    per_pair = 1 / (at_risk * (at_risk - 1))
    deviation = ((pooled[1, 0] * at_risk - all_events * first) * (at_risk - 1)) @ per_pair
    share = (first * (at_risk - 1)) * per_pair
    variance = share @ ((all_events * (at_risk - all_events) * second) * per_pair)
    return float(await mpc.output(deviation * deviation / variance))


if __name__ == "__main__":
    mpc.run(main())
