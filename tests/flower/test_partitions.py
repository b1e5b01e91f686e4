"""Real partitions of Flower Datasets, and the example on them. `make test-datasets` runs these."""

import importlib
import re
import shlex
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from fedchi2_flwr import InputError, LocalGrid, ProtocolError, compare_sites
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
    names = [f"class {number}" for number in range(classes)]
    result = compared(partitions, classes=names if kind == "string" else None)
    assert_equals_scipy(result, labels_in(partitions))
    assert {notice.code for notice in result.notices if not notice.is_note} <= {
        "sparse-sites",
        "empty-site",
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


def with_names(names, codes):
    features = datasets.Features(label=datasets.ClassLabel(num_classes=len(names)))
    dataset = datasets.Dataset.from_dict({"label": codes}, features)
    # The constructor refuses a name that is there twice, but assigning the names does not.
    dataset.info.features["label"].names = names
    return dataset


@pytest.mark.parametrize("names", [["cat", "dog", "Dog", "emu"], ["0", "1", "10", "2"]])
def test_clients_that_each_numbered_their_classes_are_compared_by_name(names):
    labels = [names[:2] * 50, names[1:3] * 50, names[2:] * 50]
    partitions = [
        datasets.Dataset.from_dict({"label": own}).class_encode_column("label") for own in labels
    ]
    assert_equals_scipy(compared(partitions), labels)
    assert_equals_scipy(compared([*partitions[:2], labels[2]]), labels)
    with pytest.raises(InputError, match="A ClassLabel counts as names"):
        compared([*partitions[:2], [0, 1] * 50])


def test_every_code_of_a_class_label_is_a_class():
    names = ["crane", "crane", "", "long " * 40 + "a", "long " * 40 + "b"]
    codes = np.random.default_rng(0).integers(-1, len(names), size=(3, 100))
    result = compared([with_names(names, own) for own in codes])
    assert_equals_scipy(result, [own[own >= 0] for own in codes])
    assert result.excluded == (codes < 0).sum()
    assert {"crane (0)", "crane (1)"} < set(result.marginals[0].levels)


def test_a_simulated_node_names_what_is_wrong_with_its_dataset(caplog):
    dataset = with_names(["a", "b"], [0, 1] * 9)
    with pytest.raises(ProtocolError):
        compared([dataset, dataset, datasets.DatasetDict(train=dataset)], "lable")
    assert "Did you mean 'label'?" in caplog.text
    assert "it holds splits" in caplog.text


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


def clear_fedavg_line(example, partitions):
    """Search the step and score it as the example does, without Flower or masks."""
    task = example.task

    def accuracy(step, seed, split):
        weights = task.initial_weights(seed)
        for number in range(1, example.config["num-server-rounds"] + 1):
            models = [
                task.train(weights, partition, np.random.default_rng([seed, number, i]))
                for i, partition in enumerate(partitions)
            ]
            mean = np.average(models, axis=0, weights=list(map(len, partitions)))
            weights = weights + step * (mean - weights)
        return task.is_right(weights, split).mean()

    step = max(example.server_app.STEPS, key=lambda step: accuracy(step, 0, "validation"))
    scores = [accuracy(step, seed + 1, "test") for seed in range(example.config["num-seeds"])]
    return f"FedAvg (step {step:g}) {np.mean(scores):.1%}"


def squeezed(text):
    return " ".join(text.split())


def assert_the_log_is_right(log, example, partitions):
    table = [np.bincount(labels, minlength=10) for labels in labels_in(partitions) if labels]
    statistic = float(re.search(r"statistic +([\d.]+)", log)[1])
    # The example's resolution, and the printout's rounding.
    assert statistic == pytest.approx(stats.chi2_contingency(table).statistic, abs=0.0101)
    assert clear_fedavg_line(example, partitions) in squeezed(log)


def command_and_ending(page):
    (command,) = re.findall(r"```bash\nflwr (.*?)\n```", page, re.DOTALL)
    (ending,) = re.findall(r"```log\n(.*?)```", page, re.DOTALL)
    return shlex.split(command), squeezed(ending)


def printed_in_process(example, capsys):
    grid = LocalGrid(example.client_app.app, CLIENTS, run_config=example.config)
    example.server_app.main(grid, SimpleNamespace(run_config=example.config))
    return capsys.readouterr().out


@pytest.mark.flower
@pytest.mark.slow
def test_the_example_runs_as_typed_and_prints_what_the_guide_shows(example):
    command, ending = command_and_ending(GUIDE)
    with flower_tools.simulation() as flower:
        (flower.home / "examples").symlink_to(ROOT / "examples")
        log = flower.cli(*command, timeout=900)
        assert flower.last_status() == "finished:completed", log
    assert ending in squeezed(log)
    partitions = own_partitions(example, "dirichlet", example.config["alpha"])
    assert_the_log_is_right(log, example, partitions)


@pytest.mark.slow
def test_the_example_prints_what_its_readme_shows_for_iid_partitions(example, capsys):
    command, ending = command_and_ending((EXAMPLE / "README.md").read_text("utf-8"))
    assert command[:-1] == [*command_and_ending(GUIDE)[0], "--run-config"]
    example.config |= tomllib.loads(command[-1])
    log = printed_in_process(example, capsys)
    assert ending in squeezed(log)
    assert_the_log_is_right(log, example, own_partitions(example, "iid", example.config["alpha"]))


@pytest.mark.parametrize(
    ("table", "verdict"),
    [
        ([[140, 60, 2], [100, 100, 1], [125, 75, 0]], "undecided"),
        ([*[[500, 500, 0]] * 9, [0, 0, 1]], "cannot say by how much"),
        ([[50, 50]] * 3, "no evidence"),
    ],
)
def test_the_example_claims_no_more_than_the_test_shows(example, table, verdict):
    assert verdict in example.verdicts.on_classes(compare_sites(table))


def test_the_example_copes_with_empty_partitions(example, capsys):
    example.config |= {"alpha": 0.02, "num-seeds": 2, "num-server-rounds": 2}
    partitions = own_partitions(example, "dirichlet", 0.02)
    assert min(map(len, partitions)) == 0
    log = printed_in_process(example, capsys)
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
