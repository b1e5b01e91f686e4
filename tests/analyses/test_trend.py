import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import Table

from fedchi2_flwr import InputError, chi2_contingency, run_study
from tests.support import ROOT
from tests.support import flower as flower_tools
from tests.support.commands import Page, json_of
from tests.support.sites import COLUMNS, LEVELS, TABLES
from tests.support.tables import random_tables, site_files, spread

STUDY = f"[variables]\ncolour = {LEVELS['colour']}\nsize = {LEVELS['size']}\n"


def reference(table, *scores):
    test = Table(np.asarray(table, float), shift_zeros=False).test_ordinal_association(*scores)
    return test.zscore, test.pvalue


@settings(max_examples=40)
@given(st.integers(2, 6), st.integers(2, 6), st.sampled_from([1, 9, 1e6]), st.integers(0, 999))
def test_it_equals_statsmodels_on_the_finishers(rows, columns, mean, seed):
    tables = random_tables(5, (rows, columns), mean, seed) + np.eye(rows, columns, dtype=int)
    for method in ("auto", "table"):
        result = chi2_contingency(tables, method, pvalue="asymptotic", dropped=[0], trend=True)
        z, pvalue = reference(tables[1:].sum(axis=0))
        assert (result.z, result.pvalue) == pytest.approx((z, pvalue), rel=1e-6, abs=1e-9)
        assert (result.statistic, result.dof) == pytest.approx((result.z**2, 1))


def test_declared_scores_and_a_level_that_nobody_has():
    scores = {"colour": [-1.5, 0.25, 7, 40], "size": [3, 2, 2, 0]}
    variables = {
        "colour": {"levels": ["r0", "none", "r1", "r2"], "scores": scores["colour"]},
        "size": {"levels": LEVELS["size"], "scores": scores["size"]},
    }
    result = run_study(site_files(TABLES), x="colour", y="size", trend=True, variables=variables)
    table = np.insert(TABLES.sum(axis=0), 1, 0, axis=0)
    expected = reference(table, *map(np.array, scores.values()))
    assert (result.z, result.pvalue) == pytest.approx(expected)


def test_a_sparse_table_gets_the_conditional_pvalue():
    result = chi2_contingency(spread([[4, 1], [1, 4]]), trend=True, seed=0)
    exact = 2 * stats.hypergeom.sf(3, 10, 5, 5)
    assert result.pvalue == pytest.approx(exact, abs=4 * result.simulation.standard_error)


def test_the_command_shows_the_trend_in_every_format(cli):
    Path("study.toml").write_text(STUDY)
    command = "test", *site_files(TABLES), *COLUMNS, "--study", "study.toml", "--trend"
    result = json_of(cli(*command, "--json", "--report", "out.html", "--output", "out.csv"))
    z, pvalue = reference(TABLES.sum(axis=0))
    assert (result["z"], result["pvalue"], result["exchanges"]) == pytest.approx((z, pvalue, 4))
    assert f"{z:.4f}" in cli(*command).stdout
    assert "colour and size follow a trend" in Page("out.html").text
    assert float(Path("out.csv").read_text().split(",")[-2]) == pytest.approx(z)


def test_the_order_of_text_levels_is_never_guessed(cli):
    files = site_files(TABLES)
    for data in (files, [files[0], "--clients", 3]):
        assert "order of the levels of 'colour'" in cli("test", *data, *COLUMNS, "--trend").stderr
    numbers = {"x": [2, 10, 9, 10, 2, 9] * 9, "y": ["no", "yes", "no", "yes", "no", "yes"] * 9}
    z = run_study([numbers] * 3, x="x", y="y", trend=True).z
    assert z == pytest.approx(reference([[54, 0], [27, 27], [0, 54]])[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "sketch"}, "only methods"),
        ({"epsilon": 1}, "epsilon does not apply"),
        ({"stratify_by_site": True}, "does not apply"),
        ({"variables": {"size": {"scores": [1, 2]}}}, "one finite score for each"),
        (
            {"variables": LEVELS | {"size": {"levels": LEVELS["size"], "scores": [1] * 4}}},
            "must differ",
        ),
        (
            {
                "variables": LEVELS
                | {"size": {"levels": LEVELS["size"], "scores": [0, 1, 2, np.pi]}}
            },
            "round them",
        ),
    ],
)
def test_what_a_trend_cannot_do_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run_study(site_files(TABLES), x="colour", y="size", trend=True, **settings)


@pytest.mark.flower
@pytest.mark.xdist_group("simulation")
@pytest.mark.slow
def test_it_runs_under_flwr_run(tmp_path):
    Path("study.toml").write_text(STUDY)
    data = ",".join(str(tmp_path / name) for name in site_files(TABLES))
    config = f'x="colour" y="size" trend=true data="{data}" study="{tmp_path}/study.toml"'
    with flower_tools.simulation() as flower:
        log = flower.run(ROOT, 4, f'{config} output="{tmp_path}/result.json"')
    assert Path("result.json").exists(), log
    result = json.loads(Path("result.json").read_text())
    assert (result["z"], result["pvalue"]) == pytest.approx(reference(TABLES.sum(axis=0)))
