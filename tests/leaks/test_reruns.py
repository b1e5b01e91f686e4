"""Running a study again, after a site's file has changed."""

import pandas as pd
import pytest

from tests.support.protocols import Federated, only_on
from tests.support.releases import (
    FILES,
    LEVELS,
    PATIENTS,
    RULES,
    SEX_BY_DEATH,
    TABLE1,
    answer,
    as_csv,
    operate,
    patients,
)

ONE_MORE = FILES[0] + "f,yes,yes,31.7\n"


def test_rerun(deploy, cli):
    sites = deploy(FILES, RULES)
    first = sites.run(**TABLE1)
    means = pd.concat(PATIENTS).groupby("died").bmi.mean()
    assert first.rows[-1].mean == pytest.approx(tuple(means))

    sites.data_path(0).write_text(ONE_MORE)
    sites.approving = False
    assert answer(sites.run(**TABLE1)) == answer(first)

    status, said = operate(cli, sites, "refresh", "--yes")
    assert status == 2
    assert "in only 1 record, which comparing two results would show" in said
    assert answer(sites.run(**TABLE1)) == answer(first)


def test_empty_export(deploy, cli):
    sites = deploy(FILES, RULES)
    first = sites.run(**TABLE1)
    sites.data_path(0).write_text("sex,hiv,died,bmi\n")
    assert answer(sites.run(**TABLE1)) == answer(first)

    for emptied in (patients(0, 0), patients(3, 0), PATIENTS[0].assign(hiv="")):
        sites.data_path(0).write_text(as_csv(emptied))
        status, said = operate(cli, sites, "refresh", "--yes")
        assert status == 2
        assert "would show this site's own counts" in said


def test_rerun_of_a_test(deploy):
    sites = deploy(FILES, RULES)
    exact = SEX_BY_DEATH | {"method": "exact"}
    first = sites.run(**exact)
    sites.data_path(0).write_text(ONE_MORE)
    assert answer(sites.run(**exact)) == answer(first)


@pytest.mark.slow
def test_rerun_of_a_model(deploy):
    sites = deploy(FILES, RULES + "subgroups = true")
    variables = {"sex": LEVELS["sex"], "died": LEVELS["died"], "bmi": {"numeric": True}}
    model = {"y": "died", "columns": ["sex", "bmi"], "variables": variables, "min_cell": 5}
    first = sites.run(analysis="regression", **model)
    sites.data_path(0).write_text(ONE_MORE)
    second = sites.run(analysis="regression", **model)
    assert second.findings[0].n == first.findings[0].n == 180
    for before, after in zip(first.coefficients, second.coefficients, strict=True):
        # The keepers' arithmetic rounds at random, which can tip the last digit that is opened.
        assert after.estimate == pytest.approx(before.estimate, abs=before.se / 100)


SIMULATED = {"pvalue": "monte-carlo", "simulations": 199}
PAIR = {"x": "sex", "y": "died"}
SEVERAL = {"y": "died", "columns": ["sex", "hiv"]}
ONE_OF_EACH = [
    PAIR | SIMULATED,
    PAIR | SIMULATED | {"method": "table"},
    PAIR | SIMULATED | {"x": "bmi", "method": "sketch", "encoding_size": 4},
    PAIR | SIMULATED | {"x": "bmi", "trend": True},
    PAIR | {"stratify_by_site": True},
    PAIR | {"strata": ["hiv"]},
    {"analysis": "heterogeneity", "x": "sex", "resolution": 0.01},
    SIMULATED | {"analysis": "fit", "x": "sex"},
    SEVERAL | SIMULATED | {"analysis": "screen"},
    SEVERAL | {"analysis": "screen", "stratify_by_site": True},
    SEVERAL | {"analysis": "screen", "columns": ["sex", "bmi"], "strata": ["hiv"]},
    SEVERAL | SIMULATED | {"analysis": "select", "k": 1},
    SEVERAL | SIMULATED | {"analysis": "table1"},
    SEVERAL | SIMULATED | {"analysis": "table1", "columns": ["bmi"], "min_cell": 5},
    SEVERAL | {"analysis": "regression"},
]


@pytest.mark.slow
@only_on(Federated, because="on stock Flower other sites may finish the run")
@pytest.mark.parametrize("study", ONE_OF_EACH, ids=lambda study: study.get("analysis", "test"))
def test_a_rerun_of_any_analysis_gives_the_same_result(deploy, study):
    methods = ["exact", "table", "sketch", "stratified", "heterogeneity"]
    sites = deploy(FILES, f"frozen-data = true\nmethods = {methods}")
    variables = LEVELS | {"bmi": {"edges": [19, 22, 25, 27, 29, 32, 35]}}
    first, second = (answer(sites.run(**study, variables=variables)) for _ in range(2))
    assert first == second
