"""Crack a Caesar cipher whose text is spread over clients, by testing all 26 shifts at once.

The text is Shakespeare's if that file is present, and otherwise Python's own documentation.
"""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from fedchi2_flwr import chisquare
from fedchi2_flwr.research import run_unmasked
from simulations.common import Counts, Numbers, Options, data_folder, run_as_script

LETTERS, TEXTS, CLIENTS = 1000, 10, 100
DROPOUTS = (0.0, 0.1, 0.2)
SIZES = (2, 5, 10, 20, 50)


@cache
def corpus() -> tuple[Counts, NDArray[np.float64]]:
    """Return letters to encrypt, as 0 to 25, and the letters' shares in the rest of the text."""
    path = data_folder() / "shakespeare.txt"
    text = path.read_text() if path.exists() else " ".join(topics.values())
    codes = np.frombuffer(text.lower().encode("ascii", "ignore"), np.uint8).astype(np.int64) - ord(
        "a"
    )
    letters, rest = np.split(codes[(codes >= 0) & (codes < 26)], [LETTERS * TEXTS])
    return letters, np.bincount(rest) / len(rest)


def histograms(ciphertext: Counts, clients: int) -> list[Counts]:
    return [np.bincount(part, minlength=26) for part in np.array_split(ciphertext, clients)]


def crack(ciphertext: Counts, shares: NDArray[np.float64], clients: int, dropout: float) -> int:
    """Return the shift that fits best, from one sealed sum."""
    result = chisquare(
        histograms(ciphertext, clients),
        [np.roll(shares, shift) for shift in range(26)],
        dropped=range(round(dropout * clients)),
        pvalue="asymptotic",
    )
    return int(np.argmin([finding.statistic for finding in result.findings]))


def crack_centrally(ciphertext: Counts, shares: NDArray[np.float64]) -> int:
    counts, expected = np.bincount(ciphertext, minlength=26), len(ciphertext) * shares
    return int(
        np.argmin([stats.chisquare(counts, np.roll(expected, n)).statistic for n in range(26)])
    )


def crack_by_sketch(ciphertext: Counts, method: str, size: int, dropout: float, seed: int) -> int:
    """As in the paper: for each shift, a 2×26 table of the ciphertext against plain English."""
    english = histograms(np.random.default_rng(seed).choice(26, LETTERS, p=corpus()[1]), CLIENTS)
    stacks = [
        [[own, np.roll(plain, shift)] for shift in range(26)]
        for own, plain in zip(histograms(ciphertext, CLIENTS), english, strict=True)
    ]
    options = {"method": method, "encoding_size": size, "pvalue": "asymptotic", "seed": seed}
    result = run_unmasked(stacks, range(round(dropout * CLIENTS)), analysis="screen", **options)
    return int(np.argmin([finding.statistic for finding in result.findings]))


def run(options: Options) -> Numbers:
    """Return the share of texts cracked. Sketches have one share per size in `sizes`."""
    letters, shares = corpus()
    texts = np.split(letters, TEXTS)[: options.size(TEXTS, 1)]
    cases = [((text + 3 + 2 * n) % 26, 3 + 2 * n) for n, text in enumerate(texts)]
    sizes = SIZES[-options.size(len(SIZES), 1) :]
    numbers: Numbers = {"texts": len(cases), "sizes": sizes}
    for dropout in DROPOUTS:
        rates: Numbers = {
            "exact": np.mean([crack(c, shares, CLIENTS, dropout) == key for c, key in cases])
        }
        rates["centralized"] = np.mean([crack_centrally(c, shares) == key for c, key in cases])
        for method in ("paper", "sketch"):
            rates[method] = [
                np.mean([crack_by_sketch(c, method, size, dropout, key) == key for c, key in cases])
                for size in sizes
            ]
        numbers[f"{dropout:.0%} dropout"] = rates
    return numbers


if __name__ == "__main__":
    run_as_script(run, __doc__)
