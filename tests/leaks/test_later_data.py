"""Records that change after an answer, in ways that only the site's operator can be told of."""

import shutil
from pathlib import Path

import pytest

from fedchi2_flwr.federation.site_folder import Site
from tests.support.operators import REFUSED, Operators
from tests.support.protocols import Stock, only_on
from tests.support.releases import (
    FILES,
    LEVELS,
    PATIENTS,
    RULES,
    SEX_BY_DEATH,
    TABLE1,
    as_csv,
    operate,
    patients,
)

REBUILT = "replaced an earlier one of this site"


def refresh(cli, sites, *frames):
    sites.data_path(0).write_text(as_csv(*frames))
    return operate(cli, sites, "refresh", "--yes")


def test_an_empty_export_in_reverse(deploy, cli):
    sites = deploy([as_csv(patients(0, 0)), *FILES[1:]], RULES)
    assert sites.run(**SEX_BY_DEATH).n == 120
    status, said = refresh(cli, sites, PATIENTS[0])
    assert status == 0
    assert "shows this site's own counts and means" in said


@pytest.mark.parametrize("deaths", [1, pytest.param(15, marks=pytest.mark.slow)])
def test_a_refresh_with_one_new_record_in_a_group(deploy, cli, deaths):
    sites = deploy(FILES, RULES)
    sites.run(**TABLE1)
    new = patients(30, 7).assign(died=["yes"] * deaths + ["no"] * (30 - deaths))
    status, said = refresh(cli, sites, PATIENTS[0], new)
    assert status == 0
    assert ("in one group of 'died'" in said) == (deaths == 1)
    if sites.has_approvals:
        assert ("1 of this site's records" in sites.approval_screen(**TABLE1)) == (deaths == 1)


on_a_stock_node = only_on(Stock, because="there a refresh is all that an operator is asked")


@pytest.mark.parametrize("heavy", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_a_refresh_with_one_new_record_in_a_subgroup(deploy, cli, heavy):
    sites = deploy(FILES, RULES + "subgroups = true")
    sites.run(**SEX_BY_DEATH, where="bmi > 25")
    new = patients(30, 7).assign(bmi=[30] * heavy + [20] * (30 - heavy))
    status, said = refresh(cli, sites, PATIENTS[0], new)
    assert status == 0
    assert ("'sex' by 'died' (where bmi > 25)" in said) == (heavy == 1)
    assert ("in only 1 record." in said) == (heavy == 1)


@pytest.mark.slow
def test_a_refresh_with_one_new_event_for_a_model(deploy, cli):
    sites = deploy(FILES, RULES + "subgroups = true")
    variables = {name: LEVELS[name] for name in ("sex", "died")}
    sites.run(analysis="regression", y="died", columns=["sex"], variables=variables, min_cell=5)
    new = patients(30, 7).assign(died=["yes"] + ["no"] * 29)
    _, said = refresh(cli, sites, PATIENTS[0], new)
    assert "model of 'died' on 'sex'" in said
    assert "only 1 record in one group of 'died'" in said


@on_a_stock_node
@pytest.mark.parametrize("in_last_ward", [1, 6])
def test_a_refresh_with_one_new_record_in_one_of_many_groups(deploy, cli, in_last_ward):
    wards = [f"ward {letter}" for letter in "abcdefghijklmnopqrstuvwxy"]
    frames = [patients(250, seed).assign(ward=wards * 10) for seed in range(3)]
    sites = deploy(list(map(as_csv, frames)), RULES)
    variables = {"sex": LEVELS["sex"], "ward": wards}
    sites.run(x="sex", y="ward", variables=variables, method="table", min_cell=5)
    new = patients(30, 7).assign(ward=[wards[-1]] * in_last_ward + [wards[0]] * (30 - in_last_ward))
    _, said = refresh(cli, sites, frames[0], new)
    assert ("only 1 record in one group of 'ward'" in said) == (in_last_ward == 1)
    assert "could not be compared" not in said


@on_a_stock_node
def test_a_refresh_says_how_many_studies_it_could_not_compare(deploy, cli):
    sites = deploy(FILES, RULES)
    sites.run(**SEX_BY_DEATH)
    _, said = refresh(cli, sites, patients(90, 7).drop(columns="sex"))
    assert "1 of its studies could not be compared" in said


@pytest.fixture
def operators(cli, capsys):
    return Operators(cli, capsys)


def test_a_rebuilt_site_folder(operators):
    shutil.rmtree("Chur")
    sites = operators.sites
    sites.sites["Chur"] = Site.set_up(Path("Chur"), "Chur", Path("Chur.csv"), ["x", "y"], {})
    sites.coordinator.add([sites.sites["Chur"].card, sites.sites["Basel"].renew()], replace=True)
    sites.join()
    assert REBUILT in operators.approve("Chur")
    assert REBUILT not in operators.approve("Basel")


def test_a_site_is_told_that_its_acceptance_covers_reruns(operators):
    operators.accept("Chur")
    operators.sites.join()
    assert "each rerun of this study" in operators.approve("Chur")
    assert "each rerun of this study" not in operators.approve("Basel")


def test_removing_a_site_whose_acceptance_is_stale(operators):
    operators.accept("Chur")
    operators.sites.join()
    operators.write_study("checks = false\n")
    operators.sites.run(study="study.toml")
    assert "site accept --for" in operators.remove("Chur")
    assert REFUSED in operators.refusal()
    operators.do("site accept Basel --for Chur --yes")
    assert "Approved" in operators.approve("Basel")
