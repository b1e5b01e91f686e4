"""The 16 pairs of variables in "Fed-χ²: Secure Federated Correlation Test", as pooled tables."""

from functools import cache

import numpy as np
import polars as pl

from simulations.common import Counts, data_folder

PAIRS = {
    "adult.csv.gz": [("occupation", "native-country")],
    "mushroom.csv": [
        ("cap-color", "odor"),
        ("gill-color", "stalk-color-above-ring"),
        ("stalk-color-below-ring", "ring-type"),
        ("spore-print-color", "habitat"),
    ],
    "lymphography.csv": [("changes_in_stru", "no_of_nodes_in")],
    "gtsrb_train.csv.gz": [
        (side, "ClassId") for side in ("Width", "Height", "Roi.X1", "Roi.Y1", "Roi.X2", "Roi.Y2")
    ],
    "credit_customer.csv": [("fea_6", "fea_7")],
    "credit_payment.csv": [("prod_code", f"OVD_t{kind}") for kind in (1, 2, 3)],
}
ADULT = "occupation × native-country"
CREDIT = "fea_6 × fea_7"
NAMES = [f"{x} × {y}" for pairs in PAIRS.values() for x, y in pairs]


@cache
def real_tables() -> dict[str, Counts]:
    """Return the tables of the files that are there. Records with "?" are left out."""
    tables: dict[str, Counts] = {}
    for name, pairs in PAIRS.items():
        if (path := data_folder() / name).exists():
            frame = pl.read_csv(path, infer_schema=False, null_values="?")
            tables |= {f"{x} × {y}": _crosstab(frame.select(x, y).drop_nulls()) for x, y in pairs}
    return tables


def _crosstab(frame: pl.DataFrame) -> Counts:
    rows, columns = (np.unique(column.to_numpy(), return_inverse=True)[1] for column in frame)
    table = np.zeros((rows.max() + 1, columns.max() + 1), np.int64)
    np.add.at(table, (rows, columns), 1)
    return table
