"""Power and level under differential privacy, on Adult and the four Mushroom pairs.

Ten clients add their noise with the real sampler; a plain sum stands in for the masked one. A
null table is drawn from the product of the real table's marginal shares.
"""

from typing import Any

import numpy as np

from fedchi2_flwr.research import run_unmasked
from simulations import datasets
from simulations.common import LEVEL, Counts, Numbers, Options, deal, run_as_script

EPSILONS = (0.1, 0.3, 1, 10, 100)
CLIENTS = 10


def rejections(tables: list[Counts], rng: np.random.Generator, **settings: Any) -> float:
    results = (run_unmasked(deal(t, CLIENTS, rng), simulations=399, **settings) for t in tables)
    return float(np.mean([result.pvalue <= LEVEL for result in results]))


def run(options: Options) -> Numbers:
    rng, numbers = np.random.default_rng(0), dict[str, Any]()
    runs, few = options.size(1000, 2), options.size(40, 1)
    for name in datasets.NAMES[:5]:
        if (table := datasets.real_tables().get(name)) is None:
            continue
        shares = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum() ** 2
        nulls = list(rng.multinomial(table.sum(), shares.ravel(), runs).reshape(-1, *table.shape))
        paper = {"method": "paper", "encoding_size": 10, "delta": 0.01}
        numbers[name] = {
            "power at 1": rejections([table] * options.size(200, 1), rng, epsilon=1),
            "level at 1": rejections(nulls, rng, epsilon=1),
            "power": [rejections([table] * few, rng, epsilon=e) for e in EPSILONS],
            "paper power": [rejections([table] * few, rng, epsilon=e, **paper) for e in EPSILONS],
            "paper level": [rejections(nulls[:few], rng, epsilon=e, **paper) for e in EPSILONS],
        }
    return {"epsilons": EPSILONS, "null runs": runs, "pairs": numbers}


if __name__ == "__main__":
    run_as_script(run, __doc__)
