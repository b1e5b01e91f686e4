"""Real partitions of Flower Datasets, and the example on them. `make test-datasets` runs these."""

import importlib
import re
import shlex
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from fedchi2_flwr import LocalGrid
from tests.support import ROOT
from tests.support import flower as flower_tools
from tests.support.labels import assert_equals_scipy, compared

datasets = pytest.importorskip("datasets")
partitioners = pytest.importorskip("flwr_datasets.partitioner")

EXAMPLE = ROOT / "examples" / "non-iid-app"
GUIDE = (ROOT / "docs" / "flower-developers.md").read_text("utf-8").split("\n## ")[1]
CLIENTS = 10
PARTITIONERS = {
    "iid": lambda: partitioners.IidPartitioner(CLIENTS),
    "dirichlet": lambda: partitioners.DirichletPartitioner(CLIENTS, "label", 0.02, 0),
    "two-classes-each": lambda: partitioners.PathologicalPartitioner(CLIENTS, "label", 2),
    "tiny": lambda: partitioners.SizePartitioner([1, 2, 3, 4, 1490]),
}


def partitions_of(dataset, partitioner):
    partitioner.dataset = dataset
    return [partitioner.load_partition(i) for i in range(partitioner.num_partitions)]


def labels_in(partitions, column="label"):
    return [list(partition[column]) for partition in partitions]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("partitioner", PARTITIONERS)
@pytest.mark.parametrize("kind", ["ClassLabel", "integer", "string"])
@pytest.mark.parametrize("classes", [10, 100])
def test_partitions_give_scipys_statistic(classes, kind, partitioner):
    labels = np.random.default_rng(0).integers(classes, size=1500)
    if kind == "string":
        labels = np.char.add("class ", labels.astype(str))
    dataset = datasets.Dataset.from_dict({"pixels": np.zeros((1500, 2, 2)), "label": labels})
    if kind == "ClassLabel":
        dataset = dataset.cast_column("label", datasets.ClassLabel(num_classes=classes))
    partitions = partitions_of(dataset, PARTITIONERS[partitioner]())
    result = compared(partitions)
    assert_equals_scipy(result, labels_in(partitions))
    assert {notice.code for notice in result.notices if not notice.is_note} <= {
        "sparse-sites",
        "empty-site",
        "coded-apart",
    }


def never(batch):
    raise AssertionError("the transform ran")


@pytest.mark.parametrize(
    "prepared",
    [
        lambda partition: partition.with_transform(never),
        lambda partition: partition.with_format("numpy", columns=["image"]),
        lambda partition: partition["character"],
    ],
)
def test_images_transforms_and_names_of_classes_do_not_matter(prepared):
    names = ["a", "A", "yes", "y", "no", "n", "None", "total"]
    columns = {
        "image": [{"bytes": b"no picture", "path": None}] * 200,
        "character": np.random.default_rng(0).integers(len(names), size=200),
    }
    features = datasets.Features(image=datasets.Image(), character=datasets.ClassLabel(names=names))
    dataset = datasets.Dataset.from_dict(columns, features)
    partitions = [*partitions_of(dataset, partitioners.IidPartitioner(4)), dataset.select([])]
    result = compared(list(map(prepared, partitions)), "character")
    assert_equals_scipy(result, labels_in(partitions, "character"))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    names = "task", "client_app", "server_app", "verdicts"
    modules = {name: importlib.import_module(f"non_iid_app.{name}") for name in names}
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text("utf-8"))
    return SimpleNamespace(**modules, config=project["tool"]["flwr"]["app"]["config"])


def own_partitions(example, kind, alpha):
    partitioner = example.task.load_partitioner(kind, alpha, CLIENTS)
    return [partitioner.load_partition(i) for i in range(CLIENTS)]


def clear_fedavg_accuracy(example, partitions):
    task = example.task
    right = []
    for seed in range(example.config["num-seeds"]):
        weights = task.initial_weights(seed)
        for number in range(1, example.config["num-server-rounds"] + 1):
            models = [
                task.train(weights, partition, np.random.default_rng([seed, number, i]))
                for i, partition in enumerate(partitions)
            ]
            weights = np.average(models, axis=0, weights=list(map(len, partitions)))
        right.append(task.is_right(weights))
    return np.mean(right)


def assert_the_log_is_right(log, example, partitions):
    table = [np.bincount(labels, minlength=10) for labels in labels_in(partitions) if labels]
    statistic = float(re.search(r"statistic +([\d.]+)", log)[1])
    assert statistic == pytest.approx(stats.chi2_contingency(table).statistic, abs=2e-4)
    assert f"FedAvg   {clear_fedavg_accuracy(example, partitions):.1%}" in log


@pytest.mark.flower
@pytest.mark.slow
def test_the_example_runs_as_typed_and_prints_what_the_guide_shows(example):
    text = GUIDE + (EXAMPLE / "README.md").read_text("utf-8")
    commands = re.findall(r"```bash\n(.*?)\n```", text, re.DOTALL)
    endings = re.findall(r"```log\n(.*?)```", text, re.DOTALL)
    with flower_tools.simulation() as flower:
        (flower.home / "examples").symlink_to(ROOT / "examples")
        for command, ending, kind in zip(commands, endings, ["dirichlet", "iid"], strict=True):
            log = flower.cli(*shlex.split(command.removeprefix("flwr ")), timeout=900)
            assert flower.last_status() == "finished:completed", log
            assert " ".join(ending.split()) in " ".join(log.split())
            partitions = own_partitions(example, kind, example.config["alpha"])
            assert_the_log_is_right(log, example, partitions)


def test_the_example_copes_with_empty_partitions(example, capsys):
    example.config |= {"alpha": 0.02, "num-seeds": 2, "num-server-rounds": 2}
    partitions = own_partitions(example, "dirichlet", 0.02)
    assert min(map(len, partitions)) == 0
    grid = LocalGrid(example.client_app.app, CLIENTS, run_config=example.config)
    example.server_app.main(grid, SimpleNamespace(run_config=example.config))
    log = capsys.readouterr().out
    assert "strongly non-IID" in log
    assert_the_log_is_right(log, example, partitions)


@pytest.mark.parametrize(("by_seed", "by_image"), [(0, 0), (0.1, 0), (0, 0.2), (0.05, 0.1)])
def test_the_example_seldom_names_a_winner_among_equals(example, by_seed, by_image):
    rng = np.random.default_rng(0)

    def right():
        chances = 0.5 + rng.normal(0, by_seed, (4, 1)) + rng.normal(0, by_image, 600)
        return rng.random((4, 600)) < chances

    verdicts = [
        example.verdicts.on_strategies({name: right() for name in "ABC"}) for _ in range(200)
    ]
    assert np.mean(["Winner: none" not in verdict for verdict in verdicts]) <= 0.05
