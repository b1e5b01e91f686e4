"""A Table 1 under differential privacy: false rejections, power, and its intervals' coverage.

Four clients add their noise with the real sampler; a plain sum stands in for the masked one. Each
table has ten columns, of which eight do not differ between the groups. In the other two, the last
group stands apart. A tenth of each column is missing. An interval covers if it holds the value
that the pooled records give without noise.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from fedchi2_flwr.research import run_unmasked
from simulations.common import LEVEL, Numbers, Options, run_as_script

CLIENTS = 4
EPSILONS = (1, 5, 100)
GROUP_SIZES = ((30, 30), (450, 450), (850, 50), (600, 250, 50), (5000, 5000))

_AGE = {"range": [18, 100], "outside": "clip"}
_STAY = {"range": [0, 60], "outside": "clip"}
VARIABLES: dict[str, Any] = {
    "common level": [0, 1],
    "rare levels": [0, 1, 2, 3, 4],
    "many levels": list(range(8)),
    "normal": _AGE,
    "unequal variances": _AGE,
    "skewed": _STAY,
    "skewed and unequal": _STAY,
    "rarely above zero": _STAY,
    "other share": [0, 1],
    "other mean": _AGE,
}

Columns = dict[str, NDArray[Any]]
# A figure's quantity, level and group.
Key = tuple[str, str | None, str | None]


def records(sizes: Sequence[int], rng: np.random.Generator) -> Columns:
    """Draw the records of groups with these sizes. The last group is the smallest."""
    group = np.repeat(np.arange(len(sizes)), sizes)
    n = len(group)
    is_last = group == len(sizes) - 1
    gamma_shape = np.where(is_last, 1, 4)
    columns = {
        "common level": rng.random(n) < 0.3,
        "rare levels": rng.choice(5, n, p=[0.7, 0.27, 0.02, 0.01, 0]),
        "many levels": rng.choice(8, n),
        "normal": rng.normal(59, 12, n),
        "unequal variances": rng.normal(59, np.where(is_last, 18, 6)),
        "skewed": rng.lognormal(1.5, 1, n),
        "skewed and unequal": rng.gamma(gamma_shape, 7 / gamma_shape),
        "rarely above zero": 60 * (rng.random(n) < 0.03),
        "other share": rng.random(n) < np.where(is_last, 0.45, 0.3),
        "other mean": rng.normal(np.where(is_last, 62, 56), 12),
    }
    with_gaps = {
        name: np.where(rng.random(n) < 0.1, np.nan, values) for name, values in columns.items()
    }
    return {"group": group, **with_gaps}


def table(columns: Columns, **settings: Any) -> Any:
    """Return the Table 1 of these records, dealt out to the clients."""
    sites = [
        {name: values[client::CLIENTS] for name, values in columns.items()}
        for client in range(CLIENTS)
    ]
    variables = {"group": np.unique(columns["group"]).tolist(), **VARIABLES}
    return run_unmasked(
        sites,
        analysis="table1",
        y="group",
        columns=list(VARIABLES),
        variables=variables,
        simulations=399,
        **settings,
    )


def without_noise(columns: Columns, name: str) -> tuple[dict[Key, float], float]:
    """Return a column's figures in each group and its usual p-value, from NumPy and SciPy."""
    values = columns[name]
    groups = [
        values[(columns["group"] == group) & ~np.isnan(values)]
        for group in np.unique(columns["group"])
    ]
    definition = VARIABLES[name]
    if isinstance(definition, dict):
        return _of_numbers([np.clip(group, *definition["range"]) for group in groups])
    counts = [np.bincount(group.astype(int), minlength=len(definition)) for group in groups]
    return _of_categories(np.array(counts))


def _of_numbers(groups: list[NDArray[Any]]) -> tuple[dict[Key, float], float]:
    figures: dict[Key, float] = {}
    for place, group in enumerate(groups):
        figures["n", None, str(place)] = len(group)
        figures["mean", None, str(place)] = group.mean()
        figures["sd", None, str(place)] = group.std(ddof=1)
    if not all(group.std() for group in groups):
        return figures, 1.0
    smds = [
        abs(a.mean() - b.mean()) / np.sqrt((a.var(ddof=1) + b.var(ddof=1)) / 2)
        for a, b in itertools.combinations(groups, 2)
    ]
    figures["smd", None, None] = float(np.mean(smds))
    return figures, stats.f_oneway(*groups, equal_var=False).pvalue


def _of_categories(counts: NDArray[Any]) -> tuple[dict[Key, float], float]:
    """`counts` is groups × levels."""
    shares = counts / counts.sum(axis=1, keepdims=True)
    figures: dict[Key, float] = {}
    for (group, level), count in np.ndenumerate(counts):
        figures["n", str(level), str(group)] = count
        figures["percent", str(level), str(group)] = 100 * shares[group, level]
    smds = []
    for p, q in itertools.combinations(shares, 2):
        covariance = (np.diag(p + q) - np.outer(p, p) - np.outer(q, q)) / 2
        smds.append(np.sqrt((p - q) @ np.linalg.pinv(covariance, rcond=1e-10) @ (p - q)))
    figures["smd", None, None] = float(np.mean(smds))
    return figures, stats.chi2_contingency(counts[:, counts.any(axis=0)]).pvalue


def _outcomes(columns: Columns) -> Iterator[tuple[tuple[str, str, str], bool]]:
    """Yield what happens to one set of records, under its setting, topic and subject."""
    exact = {}
    for name in VARIABLES:
        exact[name], pvalue = without_noise(columns, name)
        yield ("no noise", "rejected", name), pvalue <= LEVEL
    for epsilon in EPSILONS:
        for row in table(columns, epsilon=epsilon).rows:
            is_tested = row.pvalue is not None
            yield (str(epsilon), "tested", row.name), is_tested
            yield (str(epsilon), "rejected", row.name), is_tested and row.pvalue <= LEVEL
            for figure in row.intervals:
                truth = exact[row.name].get((figure.quantity, figure.level, figure.group))
                if truth is not None:
                    covers = figure.low - 1e-9 <= truth <= figure.high + 1e-9
                    yield (str(epsilon), "covered", figure.quantity), covers


def measured(sizes: Sequence[int], runs: int, rng: np.random.Generator) -> Numbers:
    """Return the shares of rows tested and rejected, and of intervals that cover, by ε."""
    outcomes: dict[tuple[str, str, str], list[bool]] = defaultdict(list)
    for _ in range(runs):
        for key, outcome in _outcomes(records(sizes, rng)):
            outcomes[key].append(outcome)
    numbers: Numbers = {}
    for (setting, topic, name), values in outcomes.items():
        topics = numbers.setdefault(setting, {})
        topics.setdefault(topic, {})[name] = float(np.mean(values))
        if topic == "covered":
            topics.setdefault("intervals", {})[name] = len(values)
    return numbers


def run(options: Options) -> Numbers:
    """Return the figures for each set of groups."""
    rng = np.random.default_rng(0)
    runs = options.size(1000, 1)
    designs = GROUP_SIZES[:1] if options.quick else GROUP_SIZES
    by_groups = {" + ".join(map(str, sizes)): measured(sizes, runs, rng) for sizes in designs}
    return {"runs": runs, "groups": by_groups}


if __name__ == "__main__":
    run_as_script(run, __doc__)
