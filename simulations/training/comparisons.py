"""Do the weighted strategies learn faster, and do selection and hiding cost accuracy?"""

from dataclasses import replace

import numpy as np
from scipy import stats

from simulations import figures
from simulations.common import Numbers, Options, run_as_script
from simulations.training.model import Weights
from simulations.training.task import STRATEGIES, Task, run_locally


def strategies(options: Options) -> Numbers:
    """Macro F1 on held-out subjects by round, with 95% t intervals over seeds.

    HWFedYogi is masked, and the others run in clear.
    """
    base = Task(data="digits", hidden="8", rounds=2) if options.quick else Task()
    seeds, numbers = range(options.size(5, 2)), dict[str, Numbers]()
    for label, records in ("all records", 0), ("1,600 records", 1600):
        runs: dict[str, list[Numbers]] = {name: [] for name in STRATEGIES}
        for seed in seeds:
            for name in STRATEGIES:
                task = replace(base, strategy=name, records=records, seed=seed)
                masked = replace(task, aggregation="masked")
                runs[name].append(run_locally(masked if name == "HWFedYogi" else task))
        f1 = {name: np.array([run["f1"] for run in own]) for name, own in runs.items()}
        numbers[label] = {name: _interval(scores) for name, scores in f1.items()}
        # The strategies share their seeds, so differences are far more precise than the scores.
        pairs = ("HWFedAvg", "FedAvg"), ("NWFedAvg", "FedAvg"), ("HWFedYogi", "FedYogi")
        numbers[f"{label}, differences"] = {
            f"{a} - {b}": _interval(f1[a] - f1[b]) for a, b in pairs
        }
    panels = {label: numbers[label] for label in ("all records", "1,600 records")}
    figures.bands(options.output / "strategies.png", panels, "round", "macro F1")
    return {"data": runs["FedAvg"][0]["data"], "seeds": len(seeds), **numbers}


def features(options: Options) -> Numbers:
    """Logistic regression by FedAvg, on a quarter of the features or on all."""
    data, clients = ("digit-shades", 10) if options.quick else ("text", 100)
    base = Task(
        data=data,
        clients=clients,
        partition="random",
        hidden="",
        rate=0.5,
        rounds=options.size(30, 2),
    )
    tasks = {
        f"federated, {d:.0%} dropout": replace(base, features="federated", dropout=d)
        for d in (0, 0.1, 0.2)
    }
    tasks |= {"centralized": replace(base, features="centralized"), "all features": base}
    numbers = {name: run_locally(task) for name, task in tasks.items()}
    curves = {name: run["accuracy"] for name, run in numbers.items()}
    figures.lines(
        options.output / "features.png",
        {"": curves},
        range(1, base.rounds + 1),
        "round",
        "accuracy",
    )
    return numbers


def aggregations(options: Options) -> Numbers:
    """How far masked and encrypted training end up from the clear run, with a smaller network."""
    base = Task(data="digits", hidden="", rounds=1) if options.quick else Task(hidden="16")
    numbers: Numbers = {}
    for name in ("FedAvg", "HWFedAvg", "NWFedAvg")[: options.size(3, 1)]:
        clear: list[Weights] = []
        numbers[name] = {
            "clear": {"f1": run_locally(replace(base, strategy=name), clear)["f1"][-1]}
        }
        for aggregation in ("masked", "paillier"):
            seen: list[Weights] = []
            run = run_locally(replace(base, strategy=name, aggregation=aggregation), seen)
            gaps = [
                np.abs(a - b).max()
                for x, y in zip(clear, seen, strict=True)
                for a, b in zip(x, y, strict=True)
            ]
            numbers[name][aggregation] = {
                "f1": run["f1"][-1],
                "largest difference": float(max(gaps)),
            }
    return numbers


def _interval(scores: np.ndarray) -> Numbers:
    margin = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
    return {"mean": scores.mean(axis=0).tolist(), "margin": np.asarray(margin).tolist()}


def run(options: Options) -> Numbers:
    return {part.__name__: part(options) for part in (strategies, aggregations, features)}


if __name__ == "__main__":
    run_as_script(run, __doc__)
