"""A model at real sites: what their policies allow, and what their operators are told."""

import shlex
from pathlib import Path

import pytest

from fedchi2_flwr import InputError
from fedchi2_flwr.secagg.calculator.calculation import Calculation, _Replay
from tests.support.cohort import LEVELS, as_files, assert_agrees, cohort, pooled_fit
from tests.support.protocols import Federated

POOLED = cohort(records=300)
FILES = as_files(POOLED)
MODEL = {
    "analysis": "regression",
    "y": "died",
    "columns": ["arm", "age"],
    "numeric": ["age"],
    "variables": LEVELS,
}
RULES = "subgroups = true\n"
# These hold only where tables or means are opened.
OF_TABLES = "withheld rows", "rows are withheld", "their mean and SD", "no statistic", "each row"


def test_a_model_under_min_cell(deploy):
    sites = deploy(FILES, RULES + 'min-cell = 5\nmethods = ["exact", "stratified"]')
    result = sites.run(**MODEL, min_cell=5, stratify_by_site=True)
    assert_agrees(result, pooled_fit(POOLED, "dead ~ arm + age + C(site)"))
    for text in (" ".join(result.to_text(verbose=True).split()), result.to_html()):
        assert "its estimates and standard errors included" in text
        assert "32 random lots" in text
        assert "rests on fewer than 5 records" in text
        assert not [words for words in (*OF_TABLES, "were withheld") if words in text]
    assert "set min_cell to 5" in sites.outcome(**MODEL)


def test_a_model_that_cannot_be_fitted_is_an_error(deploy):
    files = as_files(POOLED.assign(arm=POOLED.died.map({"no": "drug", "yes": "control"})))
    with pytest.raises(InputError, match=r"'arm' .*\(separation\)"):
        deploy(files, RULES).run(**MODEL)


def test_a_site_that_counts_no_excluded_records_says_how_to_go_on(deploy):
    sites = deploy(FILES, f"{RULES}count-excluded = false")
    assert "`checks = false`" in sites.outcome(**MODEL)
    result = sites.run(**MODEL, checks=False)
    assert (result.n, result.excluded, result.excluded_is_small) == (300, None, False)


def test_a_text_outcome_of_a_poisson_model_must_be_declared(deploy):
    sites = deploy(FILES, RULES)
    poisson = MODEL | {"family": "poisson"}
    undeclared = poisson | {"variables": {"arm": LEVELS["arm"]}}
    assert "declare them as its `levels`" in sites.outcome(**undeclared)
    assert sites.run(**poisson).measure == "risk_ratio"


def test_a_measurement_must_be_listed_as_numeric(deploy):
    sites = deploy(FILES, f"{RULES}discovery = true")
    assert "list it under `numeric`" in sites.outcome(**MODEL | {"numeric": []})


def test_the_operator_reads_the_whole_model():
    sites = Federated(Path("sites"), FILES, "min-cell = 5")
    settings = {"family": "poisson", "exposure": "years", "interaction": "arm:age", "robust": True}
    screen = sites.approval_screen(
        **MODEL | settings, reference="arm=drug", stratify_by_site=True, min_cell=5
    )
    for words in (
        "a Poisson model of 'died' on 'arm' and 'age' (the event is 'yes'; with the interaction of "
        "'arm' and 'age'; the reference level of 'arm' is 'drug'; the exposure is 'years'; each "
        "site has its own intercept, which is not opened; with robust standard errors)",
        "rounded steps",
        "learn all that the analyst learns of each model",
        "information matrix (which holds every two-way table)",
        "in a small study, single records",
        "equations in the joint table",
        "Two models can be compared",
        "one person's value is extreme",
        "terms = ['arm', 'age', 'arm:age']",
    ):
        assert words in screen
    assert not [words for words in OF_TABLES if words in screen]


def test_beside_a_table_the_operator_reads_of_both():
    sites = Federated(Path("sites"), FILES, "min-cell = 5\nmethods = ['exact', 'table']")
    analyses = [{"analysis": "regression"}, {"analysis": "table1"}]
    shared = {name: value for name, value in MODEL.items() if name != "analysis"}
    screen = sites.approval_screen(**shared, analyses=analyses)
    for words in (
        "their mean and SD",
        "from 1 to 4 are withheld",
        "A model is refused",
        "random lots",
    ):
        assert words in screen


def test_check_says_what_a_model_opens_and_finds_values_that_are_no_counts(cli):
    Path("site.csv").write_text(FILES[0])
    Path("policy.toml").write_text(f"format = 2\ncolumns = {list(POOLED)}\n{RULES}")
    Path("study.toml").write_text(
        "analysis = 'regression'\nfamily = 'poisson'\ncolumns = ['arm']\n"
        f"variables.arm = {LEVELS['arm']}"
    )
    command = shlex.split("check site.csv --study study.toml --policy policy.toml -y")
    printed = " ".join(cli(*command, "visits").stdout.split())
    errors = "with robust standard errors if every outcome is 0 or 1"
    assert f"For a Poisson model of 'visits' on 'arm' ({errors}), the server learns" in printed
    assert "Two keepers together can learn a model's pooled score" in printed
    assert "'years' has a negative number or a fraction" in cli(*command, "years").stderr


TREND = {"x": "band", "y": "died", "trend": True}
COMPARISON = {"analysis": "heterogeneity", "x": "died"}
ONE_MODEL = {name: value for name, value in MODEL.items() if name != "variables"}
BAND = {"band": {"formula": "age", "edges": [55, 65]}}


@pytest.mark.parametrize(
    ("analyses", "overheard"),
    [
        ([ONE_MODEL], None),
        ([COMPARISON], None),
        ([{"x": "arm", "y": "died", "stratify_by_site": True}], None),
        ([ONE_MODEL, TREND], "each test of trend."),
    ],
)
def test_the_screen_names_the_answers_that_requests_carry_to_all(monkeypatch, analyses, overheard):
    ended = set()
    begin = Calculation.__init__

    def watched(self, programs, openings):
        """Note the programs that a site can run to their end, from a request alone."""
        ended.update(_Replay(programs, openings).outcomes)
        begin(self, programs, openings)

    monkeypatch.setattr(Calculation, "__init__", watched)
    sites = Federated(Path("sites"), FILES, "min-cell = 5")
    study = {"analyses": analyses, "variables": LEVELS | BAND, "min_cell": 5}
    told = sites.approval_screen(**study).partition("All learn")[2].partition("The keepers")[0]
    page = sites.run(**study).to_html()
    assert ended == ({1} if overheard else set())
    assert "the statistic, rounded" not in told
    assert "their standard errors" not in told
    for text in (told, page):
        assert (f"That can hold for {overheard or ''}" in text) == bool(overheard)


def test_several_models_are_described_once_with_the_settings_that_take_effect():
    sites = Federated(Path("sites"), FILES, "min-cell = 5")
    linear = {"family": "linear", "y": "age", "columns": ["arm"], "numeric": []}
    analyses = [ONE_MODEL, ONE_MODEL | {"family": "poisson"}, ONE_MODEL | linear]
    screen = sites.approval_screen(analyses=analyses, variables=LEVELS, min_cell=5)
    assert screen.count("their standard errors") == 1
    assert "number of events (only for 1 and 2)" in screen
    assert "That can hold for each model" in screen
    assert (
        "'poisson', outcome = 'died', event = 'yes', terms = ['arm', 'age'], robust = T" in screen
    )
    assert "outcome = 'age', terms" in screen
    assert "None" not in screen


def test_the_screen_says_that_one_sites_small_count_withholds_a_comparison():
    sites = Federated(Path("sites"), FILES, "min-cell = 5")
    screen = sites.approval_screen(**COMPARISON, variables=LEVELS, min_cell=5)
    assert "at most 4 degrees of freedom, if any one compared site has such a count" in screen
