import json
import subprocess
import sys
from pathlib import Path

import pytest

from simulations import reproduce
from simulations.benchmarks import secure_sum
from simulations.common import Options
from simulations.training import comparisons
from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("with_data", [True, False])
def test_the_quick_reproduction_writes_its_numbers_and_figures(
    with_data, request, tmp_path, monkeypatch
):
    folder = request.getfixturevalue("public_data") if with_data else tmp_path
    monkeypatch.setenv("FEDCHI2_DATA", str(folder))
    command = [sys.executable, "-m", "simulations.reproduce", "--quick", "--output", tmp_path]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    numbers = json.loads(Path("reproduction.json").read_text())
    assert numbers.keys() == {"format", *reproduce.PARTS}
    assert numbers["selection"]["exact"]["agreement"] == 1
    assert numbers["discoveries"]["strong"]["decisions that differ"] == 0
    assert (
        max(numbers["accuracy"]["by_encoding_size"]["data"]["linear"]["error"]["exact, 0% lost"])
        < 1e-7
    )
    assert bool(numbers["privacy"]["pairs"]) == with_data
    assert len(list(Path().glob("*.png"))) == 11


def test_the_training_comparisons_run_on_bundled_data(tmp_path):
    options = Options(quick=True, output=tmp_path)
    assert len(comparisons.strategies(options)["all records"]) == 7
    assert comparisons.aggregations(options)["FedAvg"]["paillier"]["largest difference"] < 1e-6


def test_the_benchmarked_sums_are_both_right():
    """The benchmark raises if either sum is wrong."""
    assert secure_sum.in_process(Options(quick=True))["kB a client"]["ratio"]["median"] > 1
