"""Error, decisions, level and power: Figures 1, 6, 7 and 13 of the Fed-χ² paper.

A plain sum stands in for the masked one. All p-values here are asymptotic, as in the paper, and a
decision is right if it is that of the centralized test on all the data.
"""

from collections import defaultdict

import numpy as np
from scipy import stats

from fedchi2_flwr.research import run_unmasked
from simulations import datasets, figures
from simulations.common import LEVEL, Counts, Numbers, Options, deal, run_as_script

SIZES = (10, 25, 50, 100, 200)
DROPOUTS = (0, 5, 10, 15, 20)
STRENGTHS = (0, 0.05, 0.1, 0.15, 0.2, 0.3)
RECORDS = 10_000
# Five of the paper's 100 equal clients act as one here, since only their sum enters the result.
CLIENTS = 20


def centralized(table: Counts) -> tuple[float, bool]:
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    if min(table.shape) < 2:
        return 0.0, False
    test = stats.chi2_contingency(table, correction=False)
    return float(test.statistic), bool(test.pvalue <= LEVEL)


def by_encoding_size(options: Options) -> Numbers:
    rng, runs = np.random.default_rng(0), options.size(30, 1)
    real = dict(list(datasets.real_tables().items())[: options.size(16, 1)])
    numbers: Numbers = {}
    for name in (*datasets.KINDS, *real):
        scores: dict[tuple[str, int, int], list[tuple[float, bool]]] = defaultdict(list)
        for seed in range(runs):
            table = real[name] if name in real else datasets.synthetic(name, 0.5, RECORDS, rng)
            _score(deal(table, CLIENTS, rng), seed, scores)
        numbers[name] = {
            measure: {
                f"{method}, {lost}% lost": [
                    np.mean(scores[method, size * (method != "exact"), lost], axis=0)[place]
                    for size in SIZES
                ]
                for method in ("paper", "sketch", "exact")
                for lost in DROPOUTS
            }
            for place, measure in enumerate(("error", "accuracy"))
        }
    for measure, label, limits in (
        ("error", "mean relative error against the centralized statistic", (0, 0.8)),
        ("accuracy", "share of decisions that match the centralized test", (-0.03, 1.03)),
    ):
        panels = {name: curves[measure] for name, curves in numbers.items()}
        figures.lines(
            options.output / f"{measure}.png", panels, SIZES, "encoding size ℓ", label, ylim=limits
        )
    return {"runs": runs, "sizes": SIZES, "data": numbers}


def _score(
    tables: Counts, seed: int, scores: dict[tuple[str, int, int], list[tuple[float, bool]]]
) -> None:
    truth, decision = centralized(tables.sum(axis=0))
    for method, size in [("exact", 0), *((m, size) for m in ("paper", "sketch") for size in SIZES)]:
        for lost in DROPOUTS:
            settings: Numbers = {"method": method, "encoding_size": size or 1, "seed": seed}
            result = run_unmasked(
                tables, range(lost * CLIENTS // 100), pvalue="asymptotic", **settings
            )
            right = (result.pvalue <= LEVEL) == decision
            scores[method, size, lost].append((abs(result.statistic / truth - 1), right))


def power(options: Options) -> Numbers:
    """Return rejection rates against the strength of the association. At zero they are levels."""
    rng, runs = np.random.default_rng(1), options.size(400, 2)
    tried = {f"{m}, ℓ={size}": (m, size) for m in ("paper", "sketch") for size in (50, 200)}
    tried["exact"] = ("exact", 1)
    numbers: Numbers = {}
    for kind in datasets.KINDS[1:]:
        rates = {name: np.zeros(len(STRENGTHS)) for name in (*tried, "centralized")}
        for seed in range(runs):
            tables = [datasets.synthetic(kind, strength, RECORDS, rng) for strength in STRENGTHS]
            rates["centralized"] += [centralized(table)[1] / runs for table in tables]
            for name, (method, size) in tried.items():
                settings: Numbers = {"method": method, "encoding_size": size, "seed": seed}
                result = run_unmasked(deal(np.array(tables), 3, rng), analysis="screen", **settings)
                rates[name] += (result.pvalues <= LEVEL) / runs
        numbers[kind] = {name: values.round(6).tolist() for name, values in rates.items()}
    labels = "strength of the association (0: independent)", "share rejected at 5%"
    figures.lines(options.output / "power.png", numbers, STRENGTHS, *labels, ylim=(0, 1.03))
    return {"runs": runs, "strengths": STRENGTHS, "data": numbers}


def majority_vote(options: Options) -> Numbers:
    """Return how often most of 100 clients' own tests reach the centralized decision."""
    rng, runs, numbers = np.random.default_rng(2), options.size(10, 1), dict[str, float]()
    for name, table in list(datasets.real_tables().items())[: options.size(16, 1)]:
        votes = [
            np.mean([centralized(own)[1] for own in deal(table, 100, rng)]) for _ in range(runs)
        ]
        numbers[name] = float(np.mean((np.array(votes) > 0.5) == centralized(table)[1]))
    figures.bars(
        options.output / "majority-vote.png",
        numbers,
        "share of votes that match the centralized test",
    )
    return numbers


def run(options: Options) -> Numbers:
    return {part.__name__: part(options) for part in (by_encoding_size, power, majority_vote)}


if __name__ == "__main__":
    run_as_script(run, __doc__)
