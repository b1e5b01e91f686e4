import numpy as np
import pandas as pd
import polars as pl
import pytest

from fedchi2_flwr import FedChi2Selector, InputError, result_from_json, run_study
from tests.support.tables import scipy_test

RNG = np.random.default_rng(0)
LABEL, SITES = RNG.integers(2, size=120), np.arange(120) % 3
NOISE = RNG.integers(2, size=(2, 120))


def selector_for(frame, columns):
    sites = [frame.assign(y=LABEL)[site == SITES] for site in range(3)]
    result = run_study(sites, analysis="select", columns=columns, y="y", k=1)
    return FedChi2Selector.from_result(result_from_json(result.to_json()))


@pytest.mark.parametrize(("names", "order"), [("abc", "cab"), ("102", "012")])
def test_a_selection_from_elsewhere_finds_its_columns_by_name(names, order):
    frame = pd.DataFrame(dict(zip(names, (NOISE[0], LABEL, NOISE[1]), strict=True)))
    best = max(names, key=lambda name: scipy_test(pd.crosstab(frame[name], LABEL)).statistic)
    selector = selector_for(frame, list(order))
    for data in (frame, pl.DataFrame(frame.to_dict("list")), frame[list(order)].to_numpy()):
        assert selector.transform(data).tolist() == frame[[best]].to_numpy().tolist()
    assert selector.set_output(transform="pandas").transform(frame).equals(frame[[best]])
    with pytest.raises(InputError, match="has no column"):
        selector.transform(frame.drop(columns=best))
    with pytest.raises(InputError, match="has 2 columns named"):
        selector.transform(pd.concat([frame, frame[best]], axis=1))


@pytest.mark.parametrize("features", ["presence", "categorical"])
def test_tied_features_go_by_their_order(features):
    # Were the keepers' noise to choose, it would pick these four once in 27,405 runs.
    data = np.column_stack([NOISE[0], *[LABEL ^ (np.arange(120) < 20)] * 30])
    selector = FedChi2Selector(4, features).fit(data, LABEL, SITES)
    assert selector.result_.selected == (1, 2, 3, 4)


@pytest.mark.parametrize(
    "sites",
    [
        [np.nan, *SITES[1:]],
        [np.nan, *map(str, SITES[1:])],
        [" ", *map(str, SITES[1:])],
        pd.Series([None, *SITES[1:]], dtype="Int64"),
        np.ma.masked_equal(np.arange(120) % 4, 3),
    ],
)
def test_a_row_without_a_site_is_refused(sites):
    with pytest.raises(InputError, match="no site"):
        FedChi2Selector(1).fit(NOISE.T, LABEL, sites)
