"""The risks on the approval screen that take an analyst, a keeper or a site some work."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import InputError
from fedchi2_flwr.releases.protections.noisy import noisy_counts
from fedchi2_flwr.releases.protections.noisy.budget import gaussian_sigma
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import CellSuppression
from fedchi2_flwr.screen_sentences import Sentence
from tests.support.counted_patients import levels_of, patients_with
from tests.support.patients import as_files
from tests.support.protocols import Federated, totals_seen

pytestmark = pytest.mark.slow

CHECKED = 'min-cell = 5\nmethods = ["exact", "table"]\n'
NOISY = 'methods = ["table", "private"]\n'
# A Table 1's counts, with the missing ones first. There are enough to measure their noise.
LONG_TABLE = np.vstack([np.zeros(8, int), np.full((13, 8), 40)])


def run(frame, rules, statement, **study):
    """Run a study whose screen has this statement, and return the sites too."""
    sites = Federated(Path("sites"), as_files(frame), rules)
    assert statement.text in sites.approval_screen(**study)
    return sites, sites.run(**study)


def table_1(table):
    variables = {"arm": list("ABCDEFGH")[: np.shape(table)[1]], "x": levels_of(table)}
    return {"analysis": "table1", "y": "arm", "columns": ["x"], "variables": variables}


def test_repeats_average_the_noise_away():
    study = table_1(LONG_TABLE) | {"epsilon": 1, "simulations": 99}
    sites, first = run(patients_with({"x": LONG_TABLE}), NOISY, Sentence.NOISE_REPEATS(), **study)
    sites.approving = False
    results = [first, *(sites.run(**study) for _ in range(5))]
    errors = np.array([result.rows[0].counts for result in results]) - LONG_TABLE[1:]
    # Six runs leave 0.41 of the noise, give or take 0.03.
    assert errors.mean(axis=0).std() < 0.6 * errors.std()


def test_one_site_too_many_can_take_away_noise_that_is_needed(monkeypatch):
    """Each site knows what it added, so only the other sites' variances are left."""
    variances = []
    with_noise = noisy_counts.with_noise

    def watched(values, sigma):
        variances.append(sigma**2)
        return with_noise(values, sigma)

    monkeypatch.setattr(noisy_counts, "with_noise", watched)
    frame = patients_with({"x": [[0, 0], [40, 30], [50, 60]]})
    frame["site"] = np.arange(len(frame)) % 5
    variables = {"arm": ["A", "B"], "x": ["a", "b"]}
    study = {"x": "x", "y": "arm", "variables": variables, "method": "table", "colluding": 0.3}
    run(frame, NOISY, Sentence.NOISE_COLLUDERS(sites=2), **study, epsilon=0.5)
    needed = gaussian_sigma(0.5, 1e-6) ** 2
    assert sum(variances[2:]) == pytest.approx(needed)
    assert sum(variances[3:]) < 0.7 * needed


def test_a_keeper_can_tell_a_count_that_the_analyst_cannot(monkeypatch):
    verdicts = []
    hidden = CellSuppression.hidden

    def watched(rule, first, second):
        verdicts.append(first.reshape(2, rule.block.rows, rule.block.columns))
        return hidden(rule, first, second)

    monkeypatch.setattr(CellSuppression, "hidden", watched)
    table = [[0, 0], [40, 1], [50, 5]]
    frame = patients_with({"x": table})
    _, result = run(frame, CHECKED, Sentence.KEEPER_VERDICTS(), **table_1(table))
    size = result.group_sizes[1]
    assert [bounds[1] for bounds in result.rows[0].bounds] == [(0, size)] * 2

    (is_small, is_empty), *_ = (own[..., 1] for own in verdicts if own.shape[1] == len(table))
    groups = np.array(list(itertools.product(range(size + 1), repeat=len(table))))
    fits = (((groups > 0) & (groups < 5)) == is_small) & ((groups == 0) == is_empty)
    assert groups[fits.all(axis=1) & (groups.sum(axis=1) == size)].tolist() == [[0, 1, 5]]


def test_a_models_errors_give_a_small_count_of_two_of_its_columns():
    """The analyst tries every table of sex by smoking, of which the model opens no cell."""
    counts = [38, 2, 10, 30]
    cells = np.array(list(itertools.product((0, 1), repeat=2)))
    frame = pd.DataFrame(np.repeat(cells, counts, axis=0), columns=["male", "smokes"])
    frame["weight"] = np.random.default_rng(0).normal(75, 9, len(frame)).round(1)
    frame["site"] = frame.index % 3
    variables = {"male": [0, 1], "smokes": [0, 1]}
    study = {"y": "weight", "columns": list(variables), "variables": variables, "min_cell": 5}
    study |= {"analysis": "regression", "family": "linear"}
    _, result = run(frame, CHECKED, Sentence.EQUATIONS(), **study)

    firsts = np.array(list(itertools.product(range(1, result.n), repeat=3)))
    tables = np.column_stack([firsts, result.n - firsts.sum(axis=1)])
    tables = tables[tables[:, -1] > 0]
    design = np.column_stack([np.ones(4), cells])
    inverses = np.linalg.inv(np.einsum("tc,ci,cj->tij", tables, design, design))
    errors = result.residual_sd * np.sqrt(np.diagonal(inverses, axis1=1, axis2=2))
    opened = [coefficient.se for coefficient in result.coefficients]
    fitting = tables[np.isclose(errors, opened, rtol=0.002).all(axis=1)]
    assert set(fitting[:, 1]) == {2}


def test_a_subgroup_can_be_one_person(monkeypatch):
    totals = totals_seen(monkeypatch)
    frame = patients_with({"x": [[0, 0], [40, 30], [50, 60]]})
    frame["age"] = [95, *[60] * (len(frame) - 1)]
    variables = {"arm": ["A", "B"], "x": ["a", "b"]}
    study = {"x": "x", "y": "arm", "variables": variables, "method": "table", "where": "age > 90"}
    # One record allows no test, but by then the analyst's process has the table.
    with pytest.raises(InputError, match="at least two rows"):
        run(frame, 'methods = ["table"]', Sentence.SMALL_SUBGROUP(), **study, checks=False)
    assert totals[-1].plain[-4:].tolist() == [1, 0, 0, 0]
