"""Reproduce "Fed-χ²: Secure Federated Correlation Test", beside this package's own methods.

Writes figures and reproduction.json. Parts that need a data file leave out what is absent.
"""

from simulations import (
    accuracy,
    caesar,
    calibration,
    discoveries,
    drift,
    faults,
    figures,
    privacy,
    private_table1,
    reconstruction,
    screens,
    selection,
)
from simulations.benchmarks import encoding
from simulations.common import LEVEL, Numbers, Options, run_parts
from simulations.training import comparisons

_SIZE = "encoding size ℓ"
_SKETCHES = ("paper", "sketch")


def _calibration(options: Options) -> Numbers:
    numbers = calibration.run(options)
    rates = {name: rates for name, rates in numbers["levels"].items() if name != "runs"}
    figures.levels(options.output / "levels.png", rates, LEVEL)
    return numbers


def _selection(options: Options) -> Numbers:
    numbers = selection.run(options)
    curves = {method: numbers[method] for method in _SKETCHES}
    curves["exact"] = numbers["exact"]["agreement"]
    label = "share of the centralized features"
    figures.lines(options.output / "selection.png", {"": curves}, numbers["sizes"], _SIZE, label)
    return numbers


def _caesar(options: Options) -> Numbers:
    numbers = caesar.run(options)
    panels = {name: numbers[name] for name in map(caesar.label, caesar.DROPOUTS)}
    figures.lines(options.output / "caesar.png", panels, numbers["sizes"], _SIZE, "share cracked")
    return numbers


def _discoveries(options: Options) -> Numbers:
    numbers = discoveries.run(options)
    sizes = numbers["sizes"]
    panels = {}
    for strength in discoveries.CORRELATIONS:
        found = numbers[strength]
        for rate in ("FDR", "TDR"):
            curves = {}
            for method in _SKETCHES:
                curves[method] = [found[f"{method} {size}"][rate] for size in sizes]
            for method in ("exact", "centralized"):
                curves[method] = found[method][rate]
            panels[f"{rate}, {strength} effects"] = curves
    figures.lines(options.output / "discoveries.png", panels, sizes, _SIZE, "rate")
    return numbers


def _privacy(options: Options) -> Numbers:
    numbers = privacy.run(options)
    panels = {
        name: {
            "noisy table, power": pair["power"],
            "paper, power": pair["paper power"],
            "paper, level": pair["paper level"],
        }
        for name, pair in numbers["pairs"].items()
    }
    path = options.output / "privacy.png"
    figures.lines(path, panels, numbers["epsilons"], "ε", "share rejected at 5%", xscale="log")
    return numbers


PARTS = {
    "calibration": _calibration,
    "drift": drift.run,
    "screens": screens.run,
    "faults": faults.run,
    "accuracy": accuracy.run,
    "encoding": encoding.by_table_size,
    "reconstruction": reconstruction.run,
    "selection": _selection,
    "selected-training": comparisons.features,
    "caesar": _caesar,
    "discoveries": _discoveries,
    "privacy": _privacy,
    "private-table1": private_table1.run,
}

if __name__ == "__main__":
    run_parts(PARTS, "reproduction.json", __doc__)
