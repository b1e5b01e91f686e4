import json
import re
import runpy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from simulations.training.task import Task, run_locally
from tests.support import ROOT
from tests.support import flower as flower_tools
from tests.support.tables import scipy_test

pytestmark = [pytest.mark.slow, pytest.mark.flower, pytest.mark.xdist_group("simulation")]
SITES = [SimpleNamespace(node_config={"partition-id": number}) for number in range(5)]


@pytest.fixture(scope="module")
def flower():
    with flower_tools.simulation() as running:
        yield running


def run_example(flower, name):
    folder = ROOT / "examples" / name
    log = flower.run(folder, nodes=5)
    assert flower.last_status() == "finished:completed", log
    return log, runpy.run_path(str(next(folder.glob("*.py"))))


def statistic_and_weights(log):
    weights = json.loads(re.findall(r"weights: (\[.*\])", log)[-1])
    return float(re.search(r"statistic +([\d.]+)", log)[1]), weights


def test_a_decorator_app_tests_and_trains(flower):
    log, example = run_example(flower, "decorator-app")
    data = pd.concat([pd.DataFrame(example["load"](site)) for site in SITES], ignore_index=True)
    inputs, expected = np.c_[np.ones(1000), data["smoking"]], np.zeros(2)
    for _ in range(3):
        expected -= 0.4 * inputs.T @ (inputs @ expected - data["cough"].to_numpy()) / 1000
    statistic, weights = statistic_and_weights(log)
    table = pd.crosstab(data["smoking"], data["cough"])
    assert statistic == pytest.approx(scipy_test(table).statistic, abs=2e-4)
    assert weights == pytest.approx(expected)


def test_a_client_fn_app_tests_and_trains_beside_flowers_secagg(flower):
    log, example = run_example(flower, "client-fn-app")
    table = sum(example["Hospital"](site).table for site in SITES)
    statistic, weights = statistic_and_weights(log)
    assert statistic == pytest.approx(scipy_test(table).statistic, abs=2e-4)
    assert weights == pytest.approx([table[:, 1].sum() / 1000 * 7 / 8], abs=1e-3)


def test_one_run_compares_sites_selects_features_and_trains(flower):
    log, example = run_example(flower, "pipeline-app")
    sites = [example["load"](site) for site in SITES]
    table = [np.bincount(site["ill"]) for site in sites]
    assert float(re.search(r"statistic +([\d.]+)", log)[1]) == pytest.approx(
        scipy_test(table).statistic, abs=2e-4
    )
    accuracy = re.search(
        r"HWFedAvg on \['symptom 2', 'symptom 5', 'symptom 7'\]: accuracy ([\d.]+)", log
    )
    # The best rule for these data is a majority vote of the three symptoms.
    votes = [(sum(site[f"symptom {n}"] for n in (2, 5, 7)) >= 2) == site["ill"] for site in sites]
    assert float(accuracy[1]) == pytest.approx(np.mean(votes), abs=1e-4)


def test_a_comparison_gives_the_same_scores_on_ray_as_in_process(flower):
    task = Task(data="digits", hidden="", rounds=2, rate=0.1, strategy="HWFedAvg", clients=6)
    config = 'data="digits" hidden="" rounds=2 rate=0.1 strategy="HWFedAvg" clients=6'
    config += ' aggregation="paillier"'
    log = flower.run(ROOT / "simulations" / "training", 6, config)
    scores = re.search(r"HWFedAvg on all features: (\{.*\})", log)
    assert scores, log
    assert json.loads(scores[1])["f1"] == pytest.approx(run_locally(task)["f1"], abs=1e-6)


def test_a_template_app_with_an_integer_buffer_gains_masking_by_one_line_on_each_side(flower):
    folder = ROOT / "examples" / "template-app"
    log = flower.run(folder, nodes=5)
    task = runpy.run_path(str(folder / "template_app" / "task.py"))
    sites, state = [task["load_data"](site) for site in range(5)], task["Net"]().state
    for _ in range(3):
        nets = [task["Net"]() for _ in sites]
        for net, site in zip(nets, sites, strict=True):
            for name, value in state.items():
                net.state[name][...] = value
            task["train"](net, *site, 0.5)
        sizes = [len(labels) for _, labels in sites]
        state = {name: np.average([n.state[name] for n in nets], 0, sizes) for name in state}
    ours = json.loads(re.search(r"state: (\{.*\})", log)[1])
    for name, value in state.items():
        np.testing.assert_allclose(ours[name], value, rtol=1e-5, atol=1e-6)
    assert "The server learned which clients took part" in log
