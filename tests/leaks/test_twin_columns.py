"""A site is left out of a study on other columns, which hold nearly the same values."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import InputError, ProtocolError
from fedchi2_flwr.cli import exposure_commands, members, site_commands
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.federation import twins
from fedchi2_flwr.federation.roster import read_acceptance
from fedchi2_flwr.site.counted_records import Side
from fedchi2_flwr.site.twin_columns import are_twins
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.patients import as_files, patients
from tests.support.protocols import Federated

RULES = 'min-cell = 5\nmethods = ["table"]\n'
NAMES = ["Site0", "Site1", "Site2", "Site3"]
LEVELS = {
    "sex": ["f", "m"],
    "gender": ["F", "M"],
    "died": ["no", "yes"],
    "died30": ["no", "yes"],
    "arm": ["A", "B"],
    "ward": ["east", "north", "west"],
}
COHORT = patients(size=800)[["site", "sex", "died", "arm", "ward"]]
COHORT["gender"] = COHORT.sex.str.upper()
# One death in twelve came after the thirtieth day.
COHORT["died30"] = COHORT.died.where(COHORT.index % 12 > 0, "no")
# Half of the survivors have each of the two marks, and only the dead have both.
COHORT["left"] = np.where((COHORT.died == "yes") | (COHORT.index // 4 % 2 == 0), "yes", "no")
COHORT["closed"] = np.where((COHORT.died == "yes") | (COHORT.left == "no"), "yes", "no")
FIRST = "sex", "died", NAMES
TWINS = "gender", "died30", NAMES[:3]


def pins(*columns):
    return "[variables]\n" + "".join(f"{name} = {LEVELS[name]}\n" for name in columns)


class Sites:
    """Four sites whose operators approve at the command line."""

    def __init__(self, capsys, rules=RULES + "require-approval = true\n"):
        self.capsys = capsys
        self.consortium = Federated(Path("sites"), as_files(COHORT), rules).consortium

    def study(self, x, y, names):
        head = f'x = "{x}"\ny = "{y}"\nmethod = "table"\nmin-cell = 5\nparticipants = {names}\n'
        Path("study.toml").write_text(head + pins(x, y))
        return "study.toml"

    def approve(self, x, y, names):
        for name in names:
            site_commands.approve(Path("sites", name), self.study(x, y, names), yes=True)
        return " ".join(self.capsys.readouterr().out.split())

    def ask(self, x, y, names):
        result = self.consortium.inquiry(study=self.study(x, y, names)).run()
        pooled = COHORT[COHORT.site < len(names)]
        assert np.array_equal(result.table.counts, pd.crosstab(pooled[x], pooled[y]))

    def run(self, *study):
        screens = self.approve(*study)
        self.ask(*study)
        return screens


@pytest.mark.slow
def test_leaving_a_site_out_on_twin_columns_needs_its_acceptance(capsys):
    sites = Sites(capsys)
    sites.consortium.run(study=sites.study(*FIRST))
    with pytest.raises(InputError, match=r"must accept that.*'died30' and 'died'.*for: Site3"):
        sites.approve(*TWINS)
    # The verdict came from the records, so the analyst hears only what the operator has done.
    with pytest.raises(ProtocolError, match="waits for the site's approval"):
        sites.ask(*TWINS)

    exposure_commands.accept(Path("sites/Site3"), yes=True)
    sites.consortium.coordinator.record(read_acceptance(Path("sites/Site3/acceptance.toml")))
    sites.consortium.join()
    screens = sites.run(*TWINS)
    assert "'gender' and 'sex'" in screens
    assert "can show the own counts of Site3" in screens


@pytest.mark.slow
def test_a_study_on_other_columns_still_leaves_a_site_out(capsys):
    sites = Sites(capsys)
    sites.run(*FIRST)
    assert "nearly the same" not in sites.run("arm", "ward", NAMES[:3])


@pytest.mark.slow
@pytest.mark.parametrize("order", [(FIRST, TWINS), (TWINS, FIRST)])
def test_two_studies_that_are_approved_before_either_runs(capsys, order):
    sites = Sites(capsys)
    sites.approve(*FIRST)
    assert "'died30' and 'died'" in sites.approve(*TWINS)
    sites.ask(*order[0])
    with pytest.raises(ProtocolError, match="must accept that"):
        sites.ask(*order[1])


@pytest.mark.slow
def test_a_study_that_needs_no_approval_cannot_slip_in_before_the_approved_one(capsys):
    sites = Sites(capsys, RULES + pins("sex", "died"))
    sites.approve(*TWINS)
    with pytest.raises(ProtocolError, match="waits for the site's approval"):
        sites.ask(*FIRST)


@pytest.mark.slow
def test_nor_can_it_slip_in_if_the_same_sites_have_answered_something_else(capsys):
    sites = Sites(capsys, RULES + pins("sex", "died"))
    sites.run("arm", "ward", NAMES[:3])
    exposure_commands.accept(Path("sites/Site3"), yes=True)
    sites.consortium.coordinator.record(read_acceptance(Path("sites/Site3/acceptance.toml")))
    sites.consortium.join()
    sites.run("arm", "ward", NAMES)
    sites.approve(*TWINS)
    with pytest.raises(ProtocolError, match="waits for the site's approval"):
        sites.ask(*FIRST)
    sites.ask(*TWINS)


@pytest.mark.slow
def test_a_study_that_runs_while_the_operator_reads_the_screen_is_searched_too(capsys, monkeypatch):
    sites = Sites(capsys, RULES + pins("sex", "died"))
    monkeypatch.setattr(members, "confirm", lambda *_: sites.ask(*FIRST))
    site_commands.approve(Path("sites/Site0"), sites.study(*TWINS))
    approvals = sites.consortium.sites["Site0"].approvals
    assert approvals.twins_of(["gender", "died30"]) == {"sex", "died"}


@pytest.mark.parametrize(
    ("where", "twins_of_died"),
    [
        (["died30 == yes"], ["died30"]),
        (["ward != west", "died30 != yes"], ["died30"]),
        (["ward == west or died30 == yes"], ["died30"]),
        (["left == yes", "closed == yes"], ["left", "closed"]),
        (["ward == west"], []),
    ],
)
@pytest.mark.parametrize("subgroup_is_first", [False, True])
def test_a_twin_that_only_chooses_the_subgroup(capsys, where, twins_of_died, subgroup_is_first):
    consortium = Sites(capsys).consortium

    def terms(x, y, names, **settings):
        study = {"x": x, "y": y, "method": "table", "min_cell": 5, "participants": names}
        study |= {"variables": {name: LEVELS[name] for name in (x, y)}, **settings}
        return consortium.analyst().terms(study_from(RawSettings(None, study)))

    first, second = terms(*FIRST), terms("arm", "ward", NAMES[:3], where=where)
    pairs = {(column, "died") for column in twins_of_died}
    if subgroup_is_first:
        first, second, pairs = second, first, {pair[::-1] for pair in pairs}
    site = consortium.sites["Site0"]
    site.approvals.approve(first, days=1)
    assert twins.found(site, second) == pairs


def categories(levels):
    return Side("a", frozenset("a"), np.asarray(levels, np.int64), None)


def numbers(values):
    return Side("a", frozenset("a"), np.zeros(len(values), np.int64), np.asarray(values, float))


def test_what_makes_two_columns_twins():
    rng = np.random.default_rng(0)
    size = 2000
    stage = rng.integers(4, size=size)
    rare = rng.random(size) < 0.02
    weight = rng.normal(75, 12, size)
    often_wrong = np.where(rng.random(size) < 0.4, rng.integers(4, size=size), stage)
    age = rng.normal(60, 12, size)
    is_first = np.arange(size) == 0
    extreme = [numbers(np.where(is_first, 99_999, values)) for values in (weight, age)]
    pairs = {
        "renumbered": (categories(stage), categories(3 - stage), True),
        "merged": (categories(stage), categories(stage >= 2), True),
        "some differ": (categories(rare), categories(rare & (np.arange(size) > 100)), True),
        "as 0 and 1": (categories(rare), numbers(rare), True),
        "another unit": (numbers(weight), numbers((weight * 2.2).round()), True),
        "cut into bands": (numbers(weight), categories(weight > 75), False),
        "correlated": (numbers(weight), numbers(weight + rng.normal(0, 8, size)), False),
        "one record is extreme in both": (*extreme, False),
        "associated": (categories(stage), categories(often_wrong), False),
        "both rare": (categories(rare), categories(rng.random(size) < 0.02), False),
        "an id": (categories(np.arange(size)), categories(stage), False),
        "constant": (numbers(np.ones(size)), numbers(np.ones(size)), False),
    }
    for case, (first, second, expected) in pairs.items():
        for pair in ((first, second), (second, first)):
            assert are_twins(*pair, np.ones(size, np.int64)) == expected, case


@pytest.mark.slow
def test_unrelated_columns_are_not_twins_by_chance_even_at_a_small_site():
    rng = np.random.default_rng(1)
    found = 0
    for _ in range(5000):
        size = rng.integers(5, 60)
        first, second = (categories(rng.integers(rng.integers(2, 6), size=size)) for _ in "ab")
        found += are_twins(first, second, np.ones(size, np.int64))
    assert found == 0


@pytest.mark.parametrize("size", [20, 50, 200, 2000])
def test_sex_and_smoking_are_not_twins(size):
    rng = np.random.default_rng(size)
    for _ in range(100):
        is_male = rng.random(size) < 0.5
        smokes = rng.random(size) < np.where(is_male, 0.45, 0.1)
        assert not are_twins(categories(is_male), categories(smokes), np.ones(size, np.int64))
