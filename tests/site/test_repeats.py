"""Repeating a sealed statistic must not show it more finely than one run does."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from fedchi2_flwr import InputError
from fedchi2_flwr.releases.protections.blurred.blur import Blur
from fedchi2_flwr.releases.summands import drift_sums
from fedchi2_flwr.releases.summands.orthogonal_sketch import OrthogonalSketch
from fedchi2_flwr.secagg import rounding
from tests.support.protocols import totals_seen
from tests.support.tables import random_tables

TABLES = random_tables(4, (4, 5), mean=12)
FILES = [
    "x,y\n" + "".join(f"r{x},c{y}\n" * count for (x, y), count in np.ndenumerate(table))
    for table in TABLES
]
EXPECTED = stats.chi2_contingency(TABLES.sum(axis=0)).statistic
RULES = "methods = ['exact', 'sketch']"
RUNS = 3


def opened(total):
    return tuple(np.concatenate(total.squares))


@pytest.mark.parametrize(
    "settings", [{"method": "exact"}, {"method": "exact", "min_cell": 5}, {"method": "sketch"}]
)
def test_repeats_open_the_very_same_statistic(deploy, monkeypatch, settings):
    sites = deploy(FILES, RULES)
    seen = totals_seen(monkeypatch)
    results = [sites.run(**settings) for _ in range(RUNS)]
    assert len({opened(total) for total in seen if total.squares}) == 1
    assert results[0].statistic == pytest.approx(EXPECTED, abs=5e-5)


def test_a_sketchs_own_noise_is_the_same_in_every_run(deploy, monkeypatch):
    """Fresh noise would now and then carry the statistic over a boundary, and so show how near."""
    drawn = []
    uniform = Blur.uniform

    def record(blur, shape):
        values = uniform(blur, shape)
        drawn.append(values.tobytes())
        return values

    monkeypatch.setattr(Blur, "uniform", record)
    sites = deploy(FILES, RULES)
    for _ in range(2):
        sites.run(method="sketch")
    assert len(drawn) == 2 * len(set(drawn)) == 2 * len(FILES)


def test_repeats_open_the_very_same_drift(deploy, monkeypatch):
    """No site can leave a federation's run, so here one loses records between the two rounds."""
    vectors = OrthogonalSketch.vectors

    def with_fewer_records(sketch, scope, site):
        (stack,) = site.stacks(sketch.tables)
        fewer = SimpleNamespace(stacks=lambda _: [stack - stack // 5], secret=site.secret)
        return vectors(sketch, scope, fewer)

    monkeypatch.setattr(OrthogonalSketch, "vectors", with_fewer_records)
    sites = deploy(FILES, RULES)
    seen = totals_seen(monkeypatch)
    for _ in range(RUNS):
        # The analyst has the sums by the time it notices that nobody left.
        with pytest.raises(InputError, match="data changed between the rounds"):
            sites.run(method="sketch")
    (sums,) = {opened(total)[: drift_sums.OUTPUTS] for total in seen if total.squares}
    assert all(sums)


def test_statistics_in_several_batches_are_those_of_one(deploy, monkeypatch):
    sites = deploy(FILES, RULES)
    settings = {"analyses": [{"x": "x", "y": "y"}, {"analysis": "fit", "x": "x"}]}
    seen = totals_seen(monkeypatch)
    sites.run(**settings)
    monkeypatch.setattr(rounding, "BATCH", 1)
    sites.run(**settings)
    in_one, in_two = (opened(total) for total in seen if total.squares)
    assert len(in_one) == 2
    assert in_one == in_two
    assert not sites.keeping_secrets()
