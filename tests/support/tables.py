"""Made-up tables and files, and SciPy's answer for them."""

from pathlib import Path

import numpy as np
from scipy import stats

from simulations.common import deal


def spread(table, clients=3, seed=0):
    return deal(np.array(table), clients, np.random.default_rng(seed))


def random_tables(clients, shape=(4, 5), mean=8, seed=0):
    return np.random.default_rng(seed).poisson(mean, (clients, *shape))


def scipy_test(table, correction=True):
    table = np.asarray(table, float)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    return stats.chi2_contingency(table, correction=correction)


def write_records(path, table, x="colour", y="size"):
    lines = [f"{x},{y}"]
    for (row, column), count in np.ndenumerate(table):
        lines += [f"r{row},c{column}"] * count
    Path(path).write_text("\n".join(lines) + "\n")
    return str(path)


def site_files(tables):
    return [write_records(f"site{i}.csv", table) for i, table in enumerate(tables)]
