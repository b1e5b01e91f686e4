"""Does `sketch` keep its level and its power when clients leave between its two rounds?"""

from itertools import product

import numpy as np
from scipy import stats

from fedchi2_flwr.research import run_unmasked
from simulations.common import LEVEL, Counts, Numbers, Options, deal, run_as_script

# A table's side, and the encoding size.
SHAPES = (2, 1024), (5, 1024), (20, 50)
# The lost site's share of all records, and how far its shares lie from the other sites'.
LEAVERS = tuple(product((0.05, 0.5, 0.95), (0.02, 0.3, 1.0)))


def with_leaver(
    rng: np.random.Generator, records: int, side: int, share: float, skew: float
) -> Counts:
    """The first of five sites has its own row and column shares. The others are independent."""
    common = rng.dirichlet(np.full(side, 5), 2)
    own = (1 - skew) * common + skew * rng.dirichlet(np.full(side, 0.5), 2)
    sizes = [share, *[(1 - share) / 4] * 4]
    shares = [size * np.outer(*(common if site else own)) for site, size in enumerate(sizes)]
    return rng.multinomial(records, np.ravel(shares)).reshape(5, side, side)


def level(records: int, side: int, size: int, share: float, skew: float, runs: int) -> Numbers:
    """Return how often a true null is rejected, and how often the interval has the statistic."""
    rng, rejected, covered = np.random.default_rng([records, side, round(100 * share)]), 0, 0
    for run in range(runs):
        tables = with_leaver(rng, records, side, share, skew)
        result = run_unmasked(
            tables, [0], method="sketch", encoding_size=size, seed=run, correction=False
        )
        truth = stats.chi2_contingency(tables[1:].sum(axis=0), correction=False).statistic
        rejected += result.pvalue <= LEVEL
        covered += result.interval[0] <= truth <= result.interval[1]
    return {"rejected": rejected / runs, "covered": covered / runs}


def power(side: int, size: int, effect: float, runs: int) -> Numbers:
    """With 20 of 100 like clients lost, compare with the p-value that ignores the drift."""
    rng, rejected = np.random.default_rng(side), np.zeros(2)
    shares = (1 - effect) / side**2 + effect * np.eye(side) / side
    for run in range(runs):
        tables = deal(rng.multinomial(100_000, shares.ravel()).reshape(side, side), 100, rng)
        result = run_unmasked(
            tables, range(20), method="sketch", encoding_size=size, seed=run, correction=False
        )
        kept = min(size, result.dof)
        uncorrected = stats.chi2.sf(result.statistic * kept / result.dof, kept)
        rejected += np.array([result.pvalue, uncorrected]) <= LEVEL
    return {"corrected": rejected[0] / runs, "uncorrected": rejected[1] / runs}


def run(options: Options) -> Numbers:
    runs, cases = options.size(2000, 2), list(product((10**5, 10**7), SHAPES, LEAVERS))
    levels = {
        f"{n:,} records, {side}×{side}, share {share}, skew {skew}": level(
            n, side, size, share, skew, runs
        )
        for n, (side, size), (share, skew) in cases[: options.size(len(cases), 2)]
    }
    effects = zip(SHAPES, (0.007, 0.006, 0.01), strict=True)
    return {
        "levels": levels,
        "power": {f"{s}×{s}": power(s, size, e, options.size(500, 1)) for (s, size), e in effects},
    }


if __name__ == "__main__":
    run_as_script(run, __doc__)
