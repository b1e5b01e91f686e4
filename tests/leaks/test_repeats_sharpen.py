"""Repeating a sealed statistic must not show it more finely than one run does."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import StratifiedTable

from fedchi2_flwr import InputError, chi2_contingency
from fedchi2_flwr.releases.protections.blurred.blur import Blur
from fedchi2_flwr.releases.summands import drift_sums, goodness_of_fit, sealed_strata
from fedchi2_flwr.releases.summands.orthogonal_sketch import OrthogonalSketch
from fedchi2_flwr.secagg import rounding, squaring, wide
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.study.question import Block
from fedchi2_flwr.wire import messages as m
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
@pytest.mark.slow
def test_repeats_sharpen_no_statistic(deploy, monkeypatch, settings):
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


def test_repeats_sharpen_no_drift(deploy, monkeypatch):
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
    sums = [opened(total)[: drift_sums.OUTPUTS] for total in seen if total.squares]
    assert sums == [sums[0]] * RUNS
    assert all(sums[0])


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


POOLED = TABLES.sum(axis=0)


def padded(tables, levels):
    return np.pad(tables, [(0, 0)] * (tables.ndim - 2) + [(0, levels), (0, levels)])


def levels_of(extra):
    return {"x": [f"r{i}" for i in range(4 + extra)], "y": [f"c{i}" for i in range(5 + extra)]}


@pytest.mark.parametrize("settings", [{}, {"min_cell": 5}])
def test_empty_levels_do_not_move_the_grid(deploy, settings):
    sites = deploy(FILES, RULES)
    (statistic,) = {
        sites.run(method="exact", variables=levels_of(extra), **settings).statistic
        for extra in (0, 4, 12)
    }
    assert statistic == pytest.approx(EXPECTED, abs=5e-5)


def opened_in_clear(form, values):
    """Return the form's first output as the keepers round it, in the output's own units."""
    reply, *_ = squaring.shares_in_clear([form], wide.from_signed(values.ravel()))
    z = Vectors.from_bytes(reply.values, Layout(0, form.outputs)).sealed
    rounded = m.Rounded(rounding.rounded_in_clear(reply.values, form.step_bits))
    (outputs,) = squaring.by_form([form], rounding.opened(z, form.step_bits, [rounded]))
    return outputs[0] / 2 ** int(form.point_bits[0])


def test_empty_levels_do_not_move_the_grid_of_strata():
    statistics = set()
    for extra in (0, 3, 7):
        strata = padded(TABLES[:, :2, :2], extra)
        margins = strata.sum(axis=2), strata.sum(axis=1)
        form = sealed_strata._form([margins], [Block(*strata.shape)], 1e-4)
        statistics.add(opened_in_clear(form, strata))
    (statistic,) = statistics
    expected = StratifiedTable(list(TABLES[:, :2, :2])).test_null_odds().statistic
    assert statistic == pytest.approx(expected, abs=5e-5)


def test_other_distributions_do_not_move_the_grid_of_a_fit():
    counts = POOLED.sum(axis=1)
    n = int(counts.sum())
    forms = [goodness_of_fit._form([[1] * 4, [1, 1, 1, skew]], n, 1e-4) for skew in (1, 9, 90)]
    (squares,) = {opened_in_clear(form, counts) for form in forms}
    assert squares / n - n == pytest.approx(stats.chisquare(counts).statistic, abs=5e-5)


def test_the_number_of_sites_does_not_move_the_grid_of_a_sketch():
    with_empty_sites = [np.pad(TABLES, [(0, extra), (0, 0), (0, 0)]) for extra in (0, 4, 12)]
    (statistic,) = {
        chi2_contingency(tables, method="sketch").statistic for tables in with_empty_sites
    }
    assert statistic == pytest.approx(EXPECTED, abs=5e-5)


def test_no_setting_draws_a_whole_sketchs_noise_afresh(deploy, monkeypatch):
    sent = []
    encoded = OrthogonalSketch._encoded

    def record(*arguments):
        values = encoded(*arguments)
        sent.append(values.tobytes())
        return values

    monkeypatch.setattr(OrthogonalSketch, "_encoded", record)
    sites = deploy(FILES, RULES)
    reordered = {name: levels[::-1] for name, levels in levels_of(2).items()}
    for settings in (
        {},
        {"resolution": 1.000001e-4},
        {"resolution": 1e-3},
        {"variables": reordered, "x": "y", "y": "x"},
    ):
        statistic = sites.run(method="sketch", **settings).statistic
        assert statistic == pytest.approx(EXPECTED, abs=5e-4)
    assert len(set(sent)) == len(FILES)
