"""What can a curious server rebuild from what it saw?

Each method runs with real masking on the 16 real pairs. The server treats its view as linear
equations in the cells, solves them by non-negative least squares, and rounds.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from fedchi2_flwr import research
from simulations import datasets
from simulations.common import Counts, Numbers, Options, deal, run_as_script

Equations = tuple[NDArray[np.float64], NDArray[np.float64]]

ATTEMPTS = (
    ("table", 50),
    ("paper", 50),
    ("paper", 200),
    ("sketch", 50),
    ("sketch", 200),
    ("exact", 50),
)
SEED = 0


def equations(view: research.View, size: int) -> list[Equations]:
    """Return the marginals' equations, and then any that the last sum gives."""
    rows, columns = (np.array(marginal.totals) for marginal in view.result.marginals)
    r, c, method = len(rows), len(columns), view.result.method
    sums = np.vstack([np.kron(np.eye(r), np.ones(c)), np.kron(np.ones(r), np.eye(c))])
    known = [(sums, np.concatenate([rows, columns]).astype(float))]
    if method == "paper":
        root = np.sqrt(np.outer(rows, columns).ravel() / rows.sum())
        projection = research.paper_matrix(r * c, size, SEED)
        known.append((projection / root, view.values + projection @ root))
    elif method == "sketch":
        # An unsealed sketch would fit in 64 bits, and the server would know its scale.
        if np.abs(view.values).max() < 2**63:
            scale = np.sqrt(view.result.tested * rows.sum()) / np.linalg.norm(view.values)
            basis = np.eye(r * c, dtype=np.int64).reshape(-1, r, c)
            known.append((research.sketch(basis, rows, columns, size, SEED).T, view.values * scale))
    elif np.abs(view.values).max() <= rows.sum():
        known.append((np.eye(r * c), view.values))
    return known


def rebuild(known: list[Equations]) -> NDArray[np.float64]:
    if len(known[-1][1]) == known[-1][0].shape[1] and np.all(np.diag(known[-1][0]) == 1):
        return known[-1][1]
    matrix, values = (np.concatenate(part) for part in zip(*known, strict=True))
    norms = np.linalg.norm(matrix, axis=1)
    solution = optimize.nnls(matrix / norms[:, None], values / norms, maxiter=100 * matrix.shape[1])
    return np.asarray(np.rint(solution[0]))


def attack(table: Counts) -> dict[str, float]:
    """Return, for each method, the share of records that the server puts in the right cell."""

    def placed(guess: NDArray[np.float64]) -> float:
        return float(1 - np.abs(guess - table.ravel()).sum() / (2 * table.sum()))

    tables, scores = deal(table, 5, np.random.default_rng(SEED)), {}
    for method, size in ATTEMPTS:
        view = research.record_view(
            tables, method=method, encoding_size=size, pvalue="asymptotic", seed=SEED
        )
        known = equations(view, size)
        scores[f"{method} {size}" if method in ("paper", "sketch") else method] = placed(
            rebuild(known)
        )
    return scores | {"marginals alone": placed(rebuild(known[:1]))}


def run(options: Options) -> Numbers:
    largest = options.size(10**6, 100)
    tables = {name: t for name, t in datasets.real_tables().items() if t.size <= largest}
    scores = {name: attack(table) for name, table in tables.items()}
    attempts = next(iter(scores.values()), {})
    return {
        "tables rebuilt": {a: sum(score[a] == 1 for score in scores.values()) for a in attempts},
        "mean share placed": {a: float(np.mean([s[a] for s in scores.values()])) for a in attempts},
        "share placed": scores,
    }


if __name__ == "__main__":
    run_as_script(run, __doc__)
