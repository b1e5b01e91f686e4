"""Wherever small counts are said to be withheld, the exceptions are named too.

The expected words are written out here, so that taking one out of `small_counts` fails a test.
"""

from pathlib import Path

import numpy as np
import pytest

from fedchi2_flwr.federation import approval_screen
from tests.support.consortium import NAMES, OPEN_POLICY, Consortium
from tests.support.federation import levels, pinning
from tests.support.protocols import screen_text

TABLES = np.random.default_rng(0).poisson(9, (4, 2, 2))
EXCEPTIONS_IN_BRIEF = [
    "from 1 to 4",
    "can still show",
    "the checks on the data",
    "means and SDs",
    "comparing tables, studies or runs",
    "sites that help the analyst or each other",
]
TABLE_1 = {"analysis": "table1", "y": "y", "columns": ["x"], "numeric": ["x"]}
NUMERIC = {"variables": {"y": levels((2, 2))["y"]}, **TABLE_1}


def lacking(text, phrases):
    """Return the phrases that the text lacks, however it is wrapped or commented out."""
    words = " ".join(word for word in text.split() if word != "#")
    return [phrase for phrase in phrases if phrase not in words]


def cautions(sites, **settings):
    return screen_text(
        approval_screen.sections(sites.sites["Chur"], sites.inquiry(**settings).terms)
    )


def test_site_init_and_the_policy_that_it_writes_name_the_exceptions(cli):
    Path("data.csv").write_text("x,y\na,b\n")
    said = cli("site", "init", "new", "--name", "New", "--data", "data.csv", "--columns", "x,y")
    exceptions = [*EXCEPTIONS_IN_BRIEF, "a model's estimates", "what a keeper learns"]
    assert lacking(said.stdout, exceptions) == []
    assert lacking(Path("new/policy.toml").read_text(), exceptions) == []


def test_check_names_them(cli):
    Consortium(TABLES)
    Path("study.toml").write_text('x = "x"\ny = "y"\nmin-cell = 5\n' + pinning((2, 2)))
    said = cli("check", "Chur.csv", "--study", "study.toml", "--policy", "Chur/policy.toml")
    assert lacking(said.stdout, EXCEPTIONS_IN_BRIEF) == []


@pytest.mark.parametrize(
    "study",
    [{}, {"method": "table"}, {"analysis": "table1", "y": "y", "columns": ["x"]}],
    ids=["statistic", "table", "table1"],
)
def test_a_results_footer_names_them(study):
    result = Consortium(TABLES).run(min_cell=5, **study)
    assert lacking(str(result), EXCEPTIONS_IN_BRIEF) == []


def test_the_approval_screen_explains_them():
    explanations = [
        "What is not promised",
        "checks on the data never describe a subgroup of a few",
        "one person's extreme value",
        "A formula can add a rare condition",
        "two related columns",
        "two analyses of nearly the same records",
        "two runs between which data were renewed",
        "one site's own table",
        "at which the analyst works",
        "made-up records",
        "Two keepers together",
        "that only one site has",
        "Reruns, however many",
    ]
    assert lacking(cautions(Consortium(TABLES), min_cell=5, **NUMERIC), explanations) == []


@pytest.mark.parametrize(
    ("study", "caution"),
    [
        ({}, "Small pooled counts can be revealed"),
        ({}, "An analyst at a member site"),
        ({}, "two analyses of nearly the same records"),
        ({}, "can give away a small table's counts"),
        ({"where": "x != r0"}, "A subgroup can be one person"),
        ({"participants": NAMES[:3]}, "how many records the others hold"),
        ({"stratify_by_site": True}, "only a few candidates for each site's own table"),
        ({"min_cell": 0, **NUMERIC}, "one person's extreme value"),
        (
            TABLE_1 | {"min_cell": 0, "variables": {"x": {"aliases": {"r0": 1, "r1": 1000}}}},
            "their mean can spell out how many records have each",
        ),
    ],
)
def test_without_min_cell_it_warns_of_what_the_study_can_show(study, caution):
    assert caution in cautions(Consortium(TABLES, OPEN_POLICY), **study)


@pytest.mark.parametrize(
    ("rules", "needed"),
    [
        ("min-cell = 5", "the same sites and the same min-cell, unless a change is accepted."),
        ("min-cell = 5\nmin-difference = 0", "the same min-cell, unless a change is accepted."),
        ("", ""),
    ],
)
def test_it_says_of_later_studies_only_what_the_policy_enforces(rules, needed):
    text = cautions(Consortium(TABLES, OPEN_POLICY + rules), min_cell=5)
    assert text.partition("Later studies on these columns will need ")[2] == needed


@pytest.mark.parametrize(
    "study",
    [
        {},
        {"method": "table"},
        {"method": "table", "min_cell": 5},
        {"method": "sketch"},
        {"method": "paper"},
        {"trend": True},
        {"stratify_by_site": True},
        {"epsilon": 1},
    ],
    ids=str,
)
def test_it_speaks_of_keepers_exactly_when_they_work(study):
    sites = Consortium(TABLES, OPEN_POLICY)
    terms = sites.analyst().terms(sites.study(**study))
    screen = approval_screen.sections(sites.sites["Aarau"], terms)
    sites.run(**study)
    keepers_worked = any(what.startswith("keeper's") for what in sites.released())
    assert ("Two keepers together could" in str(screen)) == keepers_worked


@pytest.mark.parametrize(("method", "warns"), [("exact", True), ("table", False)])
def test_check_warns_of_keepers_only_where_there_are_any(cli, method, warns):
    Consortium(TABLES, OPEN_POLICY)
    Path("study.toml").write_text(f'x = "x"\ny = "y"\nmethod = "{method}"\n' + pinning((2, 2)))
    said = cli("check", "Chur.csv", "--study", "study.toml", "--policy", "Chur/policy.toml")
    assert ("Two keepers together" in said.stdout) == warns


@pytest.mark.parametrize(
    ("rules", "setting", "limit"),
    [
        ("", "", "between which the data changed"),
        ("min-cell = 5", "min-cell = 5", "between which a site refreshed"),
        ("", "epsilon = 1", "average the noise away"),
    ],
)
def test_check_says_what_two_runs_show_under_this_policy(cli, rules, setting, limit):
    Consortium(TABLES, OPEN_POLICY + rules)
    Path("study.toml").write_text(f'x = "x"\ny = "y"\n{setting}\n' + pinning((2, 2)))
    said = cli("check", "Chur.csv", "--study", "study.toml", "--policy", "Chur/policy.toml").stdout
    assert lacking(said, [limit]) == []
    assert ("Two runs between which" in said) == ("epsilon" not in setting)
