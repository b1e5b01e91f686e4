"""Records that change after an answer, in ways that only the site's operator can be told of."""

import shutil
from pathlib import Path

import pytest

from fedchi2_flwr.federation.site_folder import Site
from tests.support.operators import REFUSED, Operators
from tests.support.releases import (
    FILES,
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
