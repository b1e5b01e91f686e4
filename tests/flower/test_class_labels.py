import logging
import string
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from flwr.clientapp import ClientApp
from scipy import stats

from fedchi2_flwr import (
    FedChi2Client,
    FedChi2Strategy,
    InputError,
    LocalGrid,
    ProtocolError,
    compare_sites,
    with_fedchi2,
)
from fedchi2_flwr.flower.nodes import IN_PROCESS
from tests.support.labels import assert_equals_scipy, compared

# So few examples of 100 classes that `from_records` would take them for identifiers.
LABELS = [np.random.default_rng(size).integers(100, size=size) for size in (150, 14, 1, 0, 60)]
FORMS = {
    "array": lambda labels: labels,
    "list": lambda labels: labels.tolist(),
    "floats": lambda labels: labels.astype(np.float32),
    "one column": lambda labels: labels[:, None],
    "pandas Series": pd.Series,
    "Polars Series": pl.Series,
    "dict": lambda labels: {"image": np.zeros((len(labels), 2, 2)), "label": labels},
    "pandas": lambda labels: pd.DataFrame({"id": range(len(labels)), "label": labels}),
    "Polars": lambda labels: pl.DataFrame({"label": labels}),
}


@pytest.mark.parametrize("form", FORMS)
def test_labels_need_no_shape(form):
    assert_equals_scipy(compared(list(map(FORMS[form], LABELS))), LABELS)


def test_more_classes_than_the_default_need_max_levels():
    labels = np.random.default_rng(0).integers(1000, size=(3, 400))
    with pytest.raises(ValueError, match="raise max_levels"):
        compared(labels)
    assert_equals_scipy(compared(labels, max_levels=1000), labels)


@pytest.mark.parametrize(
    "unfit", [np.eye(3), {"class": [1, 2]}, "labels.csv", [[1], [1, 2]], pd.Series([[0, 1], [2]])]
)
def test_what_is_not_one_label_for_each_example_stops_the_run(unfit):
    with pytest.raises(ProtocolError, match="at some site, the data could not be read"):
        compared([*LABELS, unfit])


def test_no_other_column_can_be_asked_for():
    with pytest.raises(ProtocolError, match="lack a column"):
        compared(list(map(FORMS["pandas"], LABELS)), x="id")


def test_the_sites_policy_still_applies(tmp_path):
    def under(rules):
        configs = {}
        for node in range(len(LABELS)):
            policy = tmp_path / f"{node}.toml"
            policy.write_text(rules)
            configs[node] = {"policy-path": str(policy), "log-path": f"{node}.jsonl"}
        return compared(LABELS, node_configs=configs)

    assert_equals_scipy(under('columns = ["label"]'), LABELS)
    with pytest.raises(ProtocolError, match="policy"):
        under('columns = ["age"]')


def real_nodes(count):
    configs = {}
    for node in range(count):
        Path(f"{node}.toml").write_text('format = 2\ncolumns = ["label"]')
        files = {"policy-path": f"{node}.toml", "log-path": f"{node}.jsonl"}
        configs[node] = {IN_PROCESS: False, **files}
    return configs


def drawn_from(names):
    rng = np.random.default_rng(0)
    return [rng.choice(names, 300, p=rng.dirichlet([5] * len(names))).tolist() for _ in range(3)]


def codes(result):
    return [notice.code for notice in result.notices]


@pytest.mark.parametrize("settings", [{}, {"variables": {"label": {"verbatim": True}}}])
@pytest.mark.parametrize(
    "names",
    [
        list(string.digits + string.ascii_letters),
        [" ", "\n", "e", "e ", "\u00e9", "e\u0301", "?"],
        ["1.1", "1.10", "01", "1", "1,000", "true", "True"],
        ["yes", "y", "no", "n", "NA", "total"],
    ],
)
def test_a_class_is_an_exact_value(names, settings):
    labels = drawn_from(names)
    result = compared(labels, **settings)
    assert_equals_scipy(result, labels)
    assert set(result.marginals[0].levels) == set().union(*labels)
    assert "similar-classes" in codes(result)
    assert "fdd0" not in ascii(result.to_json() + result.to_html() + result.to_text(True))


def test_a_study_names_a_class_by_its_exact_spelling():
    labels = drawn_from(["Cat", "cat", "Dog", "NA", "na"])
    labelled = [[label for label in own if label != "NA"] for own in labels]
    assert "'NA'" in compared(labels).warnings[0]
    assert_equals_scipy(compared(labels, missing=["NA"]), labelled)

    declared = {"label": ["Cat", "Dog", "NA"]}
    with pytest.raises(ProtocolError, match="not among its levels"):
        compared(labels, variables=declared)
    kept = [[label for label in own if label in declared["label"]] for own in labels]
    assert_equals_scipy(compared(labels, variables=declared, drop_undeclared=True), kept)


TWINS = [["a", "b", "c"] * 50, ["A", "b", "c"] * 50, ["a", "b", "b"] * 50]


def from_records(labels, **settings):
    def client(context):
        return FedChi2Client.from_records({"label": labels[context.node_id]})

    grid = LocalGrid(with_fedchi2(ClientApp(), client), 3)
    return FedChi2Strategy(analysis="heterogeneity", x="label", clients=3, **settings).start(grid)


@pytest.mark.parametrize("labels", [TWINS, LABELS, [np.eye(3)] * 3])
@pytest.mark.parametrize(
    "settings",
    [
        {"where": "label in ('a', 'A', 'b')"},
        {"variables": {"label": {"aliases": {"b": "a", "c": "A"}}}},
        {"x": "z", "variables": {"z": {"formula": "round(label * 10)"}}},
    ],
)
def test_what_could_join_classes_is_refused_whatever_the_labels(labels, settings):
    with pytest.raises(ProtocolError, match=f"{len(labels)} nodes refused.*use from_records"):
        compared(labels, **settings)


def test_classes_that_differ_in_case_can_be_chosen():
    def only(*classes):
        return [[label for label in own if label in classes] for own in TWINS]

    declared = {"label": {"levels": ["a", "A", "b"], "verbatim": True}}
    chosen = only("a", "A", "b")
    assert_equals_scipy(compared(TWINS, variables=declared, drop_undeclared=True), chosen)
    assert_equals_scipy(compared(TWINS, missing=["c"]), chosen)
    assert_equals_scipy(from_records(TWINS, where="label != a"), only("b", "c"))

    levels = ["a", "b", "c"]
    with pytest.raises(ProtocolError, match="differ only in spelling"):
        compared(TWINS, variables={"label": levels}, missing=["A"])
    for settings in (
        {"missing": ["A"]},
        {"missing": ["A"], "variables": {"label": {"levels": levels, "verbatim": True}}},
        {"variables": {"label": levels}, "drop_undeclared": True},
    ):
        assert_equals_scipy(compared(TWINS, **settings), only(*levels))


def test_no_cell_of_a_file_passes_for_a_class():
    labels = [["a", "b"] * 9, ["a", "b", "b"] * 9, ["a", "b"] * 9]
    assert_equals_scipy(from_records([*labels[:2], ["\ufdd0A", "b"] * 9]), labels)


def test_named_classes_fit_expected_shares():
    labels = drawn_from(["Cat", "Dog"])
    result = compared(labels, analysis="fit", expected=[1, 3], variables={"label": ["Cat", "Dog"]})
    counts = pd.Series(np.ravel(labels)).value_counts().sort_index()
    assert result.statistic == pytest.approx(stats.chisquare(counts, [225, 675])[0], abs=1e-3)


@pytest.mark.parametrize("names", [["cat", "dog"], ["0", "1"], [False, True]])
def test_names_beside_numbers_are_refused(names):
    with pytest.raises(InputError, match="some classes are names"):
        compared([names * 9, [0, 1] * 9, [0, 1] * 9])


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1, np.nan] * 9,
        [0, 1, None] * 9,
        ["a", "b", np.nan] * 9,
        ["a", "b", ""] * 9,
        np.ma.array([0, 1, 9] * 9, mask=[0, 0, 1] * 9),
    ],
)
def test_unlabelled_examples_are_left_out_and_counted(labels):
    result = compared([labels] * 3)
    assert (result.n, result.excluded, result.dof) == (54, 27, 2)


def test_minus_one_gets_a_warning_unless_the_classes_are_signs():
    labelled = [[0, 1] * 50, [0, 1, 1] * 50, [0, 1] * 50]
    labels = [*labelled[:2], labelled[2] + [-1] * 100]
    assert "group-looks-missing" in codes(compared(labels))
    assert_equals_scipy(compared(labels, missing=["-1"]), labelled)
    assert "group-looks-missing" not in codes(compared(labels, variables={"label": [-1, 0, 1]}))
    assert "group-looks-missing" not in codes(compared([[-1, 1] * 50] * 3))


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).normal(70, 10, 30).round(3),
        [f"p{number}@x.org" for number in range(20)],
        range(4000, 4020),
    ],
)
def test_labels_that_may_name_people_stay_at_a_real_site(values, caplog):
    with pytest.raises(ProtocolError, match="looks like an identifier"):
        compared([values] * 3, node_configs=real_nodes(3), resolution=0.01)
    assert "pass all of them as `classes`" in Path("0.jsonl").read_text()
    assert not [record for record in caplog.records if record.name == "fedchi2"]


@pytest.mark.parametrize("name", [lambda label: f"n{label:08}", lambda label: 5000 + label])
def test_classes_that_the_app_lists_are_public(name):
    labels = [list(map(name, own)) for own in LABELS]
    classes = list(map(name, range(100)))
    assert_equals_scipy(compared(labels, classes=classes), LABELS)
    with pytest.raises(ProtocolError, match="looks like an identifier"):
        compared(labels, classes=classes[:50])


def test_clients_with_one_list_of_classes_are_not_told_that_they_code_them_apart():
    assert "coded-apart" not in codes(compared([[0, 1] * 50, [2, 3] * 50, [4, 5] * 50]))
    names = [list(pair) * 50 for pair in ("ab", "cd", "ef")]
    assert "coded-apart" in codes(compared(names))
    assert "coded-apart" not in codes(compared(names, classes=list("abcdef")))


@pytest.mark.parametrize(
    ("client", "x"),
    [
        (lambda table: FedChi2Client.from_labels(table, "lable"), "lable"),
        (FedChi2Client.from_labels, "lable"),
        (FedChi2Client.from_records, "lable"),
    ],
)
def test_a_simulated_node_says_why_its_data_do_not_fit(client, x, caplog):
    app = with_fedchi2(ClientApp(), lambda _: client({"label": [0, 1] * 9}))
    with caplog.at_level(logging.ERROR), pytest.raises(ProtocolError, match="at some site"):
        FedChi2Strategy(analysis="heterogeneity", x=x, clients=3).start(LocalGrid(app, 3))
    assert "no column 'lable'. Did you mean 'label'?" in caplog.text


def test_our_own_simulations_report_a_fault_once(cli, caplog):
    with pytest.raises(InputError):
        compare_sites([[1, 2], [3, -4], [5, 6]])
    pd.DataFrame({"label": [0, 1] * 9}).to_csv("labels.csv", index=False)
    finished = cli("compare", "labels.csv", "--clients", 3, "-x", "lable")
    assert (finished.stderr + caplog.text).count("Did you mean") == 1
    assert "do not fit" not in caplog.text
