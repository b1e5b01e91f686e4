"""Comparing the classes of clients that hold labels."""

import pandas as pd
import pytest
from flwr.clientapp import ClientApp
from scipy import stats

from fedchi2_flwr import FedChi2Client, FedChi2Strategy, LocalGrid, with_fedchi2


def compared(data, column="label", node_configs=None, classes=None, **settings):
    def client(context):
        return FedChi2Client.from_labels(data[context.node_id], column, classes=classes)

    grid = LocalGrid(with_fedchi2(ClientApp(), client), len(data), node_configs)
    settings = {"analysis": "heterogeneity", "x": column, "clients": len(data)} | settings
    return FedChi2Strategy(**settings).start(grid)


def assert_equals_scipy(result, labels_by_client):
    pairs = [(client, label) for client, labels in enumerate(labels_by_client) for label in labels]
    records = pd.DataFrame(pairs)
    expected = stats.chi2_contingency(pd.crosstab(records[0], records[1]), correction=False)
    assert result.statistic == pytest.approx(expected.statistic, abs=1e-4)
    assert (result.dof, result.n) == (expected.dof, len(pairs))
