"""What the experiments share: their options, and ways to make clients' tables."""

import argparse
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Counts = NDArray[np.int64]
Numbers = dict[str, Any]

LEVEL = 0.05
DATA_VARIABLE = "FEDCHI2_DATA"


def data_folder() -> Path:
    """The papers' data sets are not shipped. docs/results.md says where to get them."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    return Path(os.environ.get(DATA_VARIABLE, default))


@dataclass(frozen=True)
class Options:
    quick: bool = False
    output: Path = Path("output")

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full


def parse_options(description: str | None, choices: list[str]) -> tuple[Options, list[str]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a few runs, to check that it works")
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder to write to")
    if choices:
        parser.add_argument("--only", nargs="+", choices=choices, help="run just these parts")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    return Options(arguments.quick, arguments.output), getattr(arguments, "only", None) or choices


def run_as_script(experiment: Callable[[Options], Numbers], description: str | None) -> None:
    print(json.dumps(experiment(parse_options(description, [])[0]), indent=1))


def deal(table: Counts, clients: int, rng: np.random.Generator) -> Counts:
    """Give each record to a client at random. The first axis of the result is the client."""
    return np.moveaxis(rng.multinomial(table, np.full(clients, 1 / clients)), -1, 0)


def independent_clients(
    rng: np.random.Generator, clients: int, records: int, side: int, skewed: bool = False
) -> Counts:
    """Draw tables whose sum over any subset of clients has independent rows and columns.

    Skewed clients have log-normal sizes, and each its own Dirichlet(0.5) row shares. The column
    shares are common to all, or else pooling would itself create an association.
    """
    sizes = rng.lognormal(0, 1, clients) if skewed else np.ones(clients)
    rows = rng.dirichlet(np.full(side, 0.5), clients) if skewed else np.ones((clients, side)) / side
    shares = (sizes / sizes.sum())[:, None, None] * rows[:, :, None] * np.full(side, 1 / side)
    return rng.multinomial(records, shares.ravel()).reshape(shares.shape)


@cache
def normal_shares(correlation: float, side: int = 20) -> NDArray[np.float64]:
    """Return the cell shares of a bivariate normal, cut into classes of equal probability."""
    points = 50 * side
    x = stats.norm.ppf((np.arange(points) + 0.5) / points)
    edges = stats.norm.ppf(np.linspace(0, 1, side + 1))
    below = stats.norm.cdf((edges - correlation * x[:, None]) / np.sqrt(1 - correlation**2))
    return np.asarray(np.diff(below).reshape(side, -1, side).sum(axis=1) / points)
