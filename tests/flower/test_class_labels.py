import numpy as np
import pandas as pd
import polars as pl
import pytest

from fedchi2_flwr import ProtocolError
from tests.support.labels import assert_equals_scipy, compared

# So few examples of 100 classes that `from_records` would take them for identifiers.
LABELS = [np.random.default_rng(size).integers(100, size=size) for size in (150, 14, 1, 0, 60)]
FORMS = {
    "array": lambda labels: labels,
    "list": lambda labels: labels.tolist(),
    "names": lambda labels: [f"n{label:08}" for label in labels],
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


@pytest.mark.parametrize("unfit", [np.eye(3), {"class": [1, 2]}, "labels.csv", [[1], [1, 2]]])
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
