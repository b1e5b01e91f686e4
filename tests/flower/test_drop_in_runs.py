"""The steps that a Flower developer takes after the quickstart, through `flwr run`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT
from tests.support import flower as flower_tools

pytestmark = [pytest.mark.flower, pytest.mark.slow]
CLEAR_APP = Path(__file__).parent / "checkpoint-app"
CHANGES = {
    "import numpy as np\n": (
        "import numpy as np\nfrom fedchi2_flwr import SecureAggregation, with_averaging\n"
    ),
    "client = ClientApp()": "client = with_averaging(ClientApp(), same_message=True)",
    "    strategy.save_to": "    strategy = SecureAggregation(strategy)\n    strategy.save_to",
}


@pytest.fixture(scope="module")
def flower():
    with flower_tools.simulation() as running:
        yield running


@pytest.fixture
def masked_app(tmp_path):
    folder = shutil.copytree(CLEAR_APP, tmp_path / "masked-app")
    source = (folder / "checkpoint_app.py").read_text()
    for old, new in CHANGES.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    (folder / "checkpoint_app.py").write_text(source)
    return folder


# These come first, since a SuperLink may keep the last number of nodes that it was given.
@pytest.mark.parametrize("app", ["bundled", "masked"])
def test_plain_flwr_run_has_two_nodes_and_ends_with_the_option_to_change(flower, app, masked_app):
    log = flower.run(ROOT if app == "bundled" else masked_app)
    assert re.search(r'--federation-config "num-supernodes=\d+"', log), log
    assert flower.last_status() == "finished:failed"


def test_a_strategys_own_start_writes_the_clear_runs_checkpoints(flower, masked_app, tmp_path):
    for name, app in (("clear", CLEAR_APP), ("masked", masked_app)):
        (tmp_path / name).mkdir()
        log = flower.run(app, 4, f'nodes=4 folder="{tmp_path / name}"')
        assert flower.last_status() == "finished:completed", log
    assert "Round 3, train: 4 of 4 nodes took part" in log
    assert "Every mean covered clients that were sent the same model and config" in log
    precision = float(re.search(r"precision: (\S+)", log)[1])
    assert precision < 1e-9
    for number in (1, 2, 3):
        clear, masked = (np.load(tmp_path / n / f"round-{number}.npy") for n in ("clear", "masked"))
        assert np.abs(clear).max() > 0.1
        # The stated precision is that of one round's mean, and these steps contract.
        assert np.abs(masked - clear).max() <= number * precision


def test_real_nodes_agree_on_what_they_were_sent(masked_app, tmp_path):
    with flower_tools.deployment(f"partition-id={site}" for site in range(3)) as flower:
        config = f'nodes=3 folder="{tmp_path}"'
        log = flower.cli("run", masked_app, "hospitals", "--stream", "--run-config", config)
    assert "Round 3, train: 3 of 3 nodes took part" in log, log
    assert "Every mean covered clients that were sent the same model and config" in log
    assert len(list(tmp_path.glob("round-*.npy"))) == 3
