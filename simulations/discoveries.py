"""Does SAFFRON keep its false discovery rate on federated p-values?

As in the paper: 100 batches of 100 tests on 20×20 tables, over 10 clients, from bivariate normal
data, with 59% of the null hypotheses false. The paper gives neither its sample size nor its
correlations. Here each test has 10,000 records, with correlations that are strong or weak.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import stats

from fedchi2_flwr import Saffron, screen
from fedchi2_flwr.research import run_unmasked
from simulations.common import Counts, Numbers, Options, deal, run_as_script
from simulations.datasets import synthetic_shares

CORRELATIONS = {"strong": (0.2, 0.8), "weak": (0.05, 0.2)}
SIZES = (10, 50, 200, 300)
CLIENTS, RECORDS, BATCH = 10, 10_000, 100


def batches(seed: int, count: int, low: float, high: float) -> Iterator[tuple[Counts, list[bool]]]:
    rng = np.random.default_rng(seed)
    shares = np.array(
        [synthetic_shares("linear", rho).ravel() for rho in (0, *np.linspace(low, high, 10))]
    )
    for _ in range(count):
        kinds = rng.integers(1, len(shares), BATCH) * (rng.random(BATCH) < 0.59)
        tables = rng.multinomial(RECORDS, shares[kinds]).reshape(BATCH, 20, 20)
        yield deal(tables, CLIENTS, rng), (kinds > 0).tolist()


def decisions(pvalues: Sequence[float]) -> list[bool]:
    stream = Saffron(alpha=0.05, w0=0.025, lambda_=0.5)
    return [stream.test(pvalue).rejected for pvalue in pvalues]


def rates(pvalues: Sequence[float], truth: Sequence[bool]) -> dict[str, float]:
    rejected, real = np.array(decisions(pvalues)), np.array(truth)
    false = (rejected & ~real).sum() / max(rejected.sum(), 1)
    return {"FDR": float(false), "TDR": float(rejected[real].mean())}


def stream(seed: int, count: int, strength: str, tried: Sequence[tuple[str, int]]) -> Numbers:
    """Run one stream. "exact" uses real masking, and the sketches a plain sum."""
    pvalues: dict[str, list[float]] = {}
    truth: list[bool] = []
    for number, (stacks, real) in enumerate(batches(seed, count, *CORRELATIONS[strength])):
        truth += real
        central = [stats.chi2_contingency(table).pvalue for table in stacks.sum(axis=0)]
        pvalues.setdefault("centralized", []).extend(central)
        for method, size in tried:
            if method == "exact":
                pvalues.setdefault(method, []).extend(screen(stacks).pvalues)
                continue
            # Without dropouts a sketch depends only on the pooled table, so three clients do.
            merged = [part.sum(axis=0) for part in np.array_split(stacks, 3)]
            settings: Numbers = {
                "method": method,
                "encoding_size": size,
                "seed": 1000 * seed + number,
            }
            result = run_unmasked(merged, analysis="screen", **settings)
            pvalues.setdefault(f"{method} {size}", []).extend(result.pvalues)
    numbers: Numbers = {name: rates(values, truth) for name, values in pvalues.items()}
    if "exact" in pvalues:
        pairs = zip(decisions(pvalues["exact"]), decisions(pvalues["centralized"]), strict=True)
        numbers["decisions that differ"] = sum(ours != theirs for ours, theirs in pairs)
    return numbers


def run(options: Options) -> Numbers:
    count, sizes = options.size(100, 1), SIZES[: options.size(len(SIZES), 2)]
    tried = [("exact", 0), *((method, size) for method in ("paper", "sketch") for size in sizes)]
    numbers: Numbers = {strength: stream(0, count, strength, tried) for strength in CORRELATIONS}
    # One stream's share of false discoveries is random; the FDR is its mean.
    repeats = [
        stream(seed, count, "strong", [("sketch", 50)]) for seed in range(options.size(10, 2))
    ]
    for name in ("centralized", "sketch 50"):
        shares = [repeat[name]["FDR"] for repeat in repeats]
        numbers[f"{name} over {len(repeats)} streams"] = {
            "FDR": np.mean(shares),
            "error": stats.sem(shares),
        }
    return numbers | {"sizes": sizes}


if __name__ == "__main__":
    run_as_script(run, __doc__)
