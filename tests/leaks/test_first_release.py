"""A file that changes after an approval, and before the site has frozen it."""

import os
import re
import time
from pathlib import Path

import pandas as pd
import pytest

from fedchi2_flwr import Federation, ProtocolError
from fedchi2_flwr.cli import site_commands
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.site import file_dates
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.second_release import federations, workspace
from tests.support.protocols import RESULT, Federated, Stock, only_on
from tests.support.releases import FILES, LEVELS, PATIENTS, RULES, SEX_BY_DEATH, TABLE1, operate
from tests.support.stored_federation import sites_in_process

with_an_operator = only_on(Federated, because="stock Flower has no approvals")
ONE_MORE = FILES[0] + "f,yes,yes,30.05\n"
ABOVE = SEX_BY_DEATH | {"where": "bmi > 30.05"}
FROM = SEX_BY_DEATH | {"where": "bmi >= 30.05"}
ASKED_AGAIN = "must approve it again"
STORED_STUDY = federations.study_file("default", "statistic")


@pytest.fixture
def approve(capsys):
    """Return a function that approves a study everywhere, and returns the first site's screen."""

    def approved(sites, study):
        terms = sites.consortium.analyst().terms(study_from(RawSettings(None, dict(study))))
        first, *others = sites.consortium.sites.values()
        for site in others:
            site.approvals.approve(terms, days=1)
        first.approvals.note(terms)
        site_commands.approve(first.folder, terms.id, yes=True)
        return " ".join(capsys.readouterr().out.split())

    return approved


@with_an_operator
def test_approvals_before_the_first_release(deploy, approve, cli):
    sites = deploy(FILES, RULES, approving=False)
    approve(sites, ABOVE)
    assert "between the two" not in approve(sites, FROM)
    sites.data_path(0).write_text(ONE_MORE)
    assert ASKED_AGAIN in sites.outcome(**ABOVE)
    assert not sites.uploaders()
    assert "needs your approval again" in operate(cli, sites, "status")[1]

    assert "1 of this site's records" in approve(sites, FROM)
    assert sites.run(**FROM).n == (pd.concat(PATIENTS).bmi >= 30.05).sum() + 1
    # The release that this run made must not revive the other approval.
    assert "must approve study" in sites.outcome(**ABOVE)


@with_an_operator
def test_a_first_release_by_refresh_ends_such_approvals_too(deploy, approve, cli):
    sites = deploy(FILES, RULES, approving=False)
    approve(sites, SEX_BY_DEATH)
    sites.data_path(0).write_text(ONE_MORE)
    assert "These approvals end" in operate(cli, sites, "refresh", "--yes", "--unchanged")[1]
    assert "must approve study" in sites.outcome(**SEX_BY_DEATH)

    # As advised for a file that changes often, the approval now comes after the release.
    approve(sites, SEX_BY_DEATH)
    sites.data_path(0).write_text(FILES[1])
    assert sites.run(**SEX_BY_DEATH).n == 181


@with_an_operator
def test_a_file_that_is_written_again_with_the_same_bytes_keeps_its_approval(deploy, approve):
    sites = deploy(FILES, RULES, approving=False)
    approve(sites, SEX_BY_DEATH)
    os.utime(sites.data_path(0), (time.time() + 60,) * 2)
    assert sites.outcome(**SEX_BY_DEATH) == RESULT


@with_an_operator
@pytest.mark.parametrize("others", [[], [TABLE1]], ids=["only study", "one of two"])
def test_mending_a_file_that_failed_its_only_study_needs_no_approval(deploy, approve, others):
    sites = deploy([FILES[0] + "x,no,no,30\n", *FILES[1:]], RULES, approving=False)
    for study in [*others, SEX_BY_DEATH]:
        approve(sites, study)
    assert "not among its levels" in sites.outcome(**SEX_BY_DEATH)
    sites.data_path(0).write_text(FILES[0] + "f,no,no,30\n")
    assert (ASKED_AGAIN if others else RESULT) in sites.outcome(**SEX_BY_DEATH)


@pytest.fixture
def upgraded(tmp_path, monkeypatch):
    """Open a federation that the last release left, and return a function that reruns a study."""
    monkeypatch.chdir(tmp_path)
    workspace.fill()
    federations.restore("default")

    def rerun():
        with Federation("default/hub") as connection:
            return connection.run(STORED_STUDY)

    with sites_in_process(federations.site_folders("default")):
        yield rerun


def test_rerun_after_an_upgrade(upgraded, cli):
    with open("data/north.csv", "a") as file:
        file.write("65,F,O,never,yes,1,true,seen\r\n")
    with pytest.raises(ProtocolError, match=f"^north refused: .*{ASKED_AGAIN}"):
        upgraded()

    screen = cli("site", "approve", "default/north", STORED_STUDY, "--yes").stdout
    assert "its file has been written since" in " ".join(screen.split())
    assert upgraded().n == 601


def test_an_upgraded_site_whose_file_was_only_copied_can_keep_its_approvals(upgraded, cli):
    Path("data/north.csv").touch()
    assert "--unchanged" in cli("site", "studies", "default/north").stderr
    assert cli("site", "refresh", "default/north", "--unchanged", "--yes").returncode == 0
    assert upgraded().n == 600


def test_a_file_that_is_moved_in_under_an_old_date_ends_the_approvals(upgraded, cli):
    # Only a key that was put in place with its old date shows that the whole folder was copied.
    Path("default/north/private.key").touch()
    Path("later.csv").write_bytes(Path("data/north.csv").read_bytes() + b"65,F,O,,yes,1,true,\r\n")
    os.utime("later.csv", (0, 0))
    os.replace("later.csv", "data/north.csv")
    with pytest.raises(ProtocolError, match=f"^north refused: .*{ASKED_AGAIN}"):
        upgraded()


@pytest.mark.parametrize(("minutes", "counts"), [(-60, True), (-2, False), (2, False), (60, True)])
def test_being_put_in_place_counts_unless_the_key_was_copied_too(monkeypatch, minutes, counts):
    placed = 10**9
    dates = {"data": (5, placed), "key": (1, placed + 60 * minutes)}
    monkeypatch.setattr(file_dates, "_written_and_placed", dates.get)
    assert file_dates.latest(["data"], "key") == (placed if counts else 5)


on_a_stock_node = only_on(Stock, because="in a federation the approval ends")
OTHER_COLUMN = {"analysis": "fit", "x": "hiv", "variables": {"hiv": LEVELS["hiv"]}, "min_cell": 5}
MUST_REFRESH = "its file has changed since it last answered"


def answered_long_ago(deploy, shared_log=False):
    """Return nodes that answered straight from their files, and were then restored with dates."""
    sites = deploy(FILES, "methods = ['exact', 'table']\n")
    sites.run(**SEX_BY_DEATH)
    for site in sites.numbers:
        log = sites.log_path(site).read_text()
        old_log = sites.folder / f"old{0 if shared_log else site}.jsonl"
        with old_log.open("a") as file:
            file.write(re.sub(r'("time": ?")\d{4}', r"\g<1>2020", log))
        sites._nodes.configs[site]["log-path"] = str(old_log)
        with sites.policy_path(site).open("a") as policy:
            policy.write("min-cell = 5")
        for path in (sites.policy_path(site), sites.data_path(site)):
            os.utime(path, (0, 0))
    return sites


@on_a_stock_node
def test_an_upgraded_node_with_the_same_file_makes_its_first_release(deploy, cli):
    sites = answered_long_ago(deploy)
    assert sites.outcome(**OTHER_COLUMN) == RESULT

    # The release stands for the answers from before it, whatever it has answered itself.
    corrected = PATIENTS[0].copy()
    corrected.loc[corrected.index[corrected.died == "no"][0], "died"] = "yes"
    sites.data_path(0).write_text(corrected.to_csv(index=False))
    assert "in only 1 record" in operate(cli, sites, "refresh", "--yes")[1]
    assert sites.run(**SEX_BY_DEATH).n == 180


@on_a_stock_node
@pytest.mark.parametrize("is_moved_in", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_upgraded_node_with_a_changed_file_refuses_a_rerun(deploy, cli, is_moved_in):
    sites = answered_long_ago(deploy)
    sites.data_path(0).write_text(ONE_MORE)
    if is_moved_in:
        os.utime(sites.data_path(0), (0, 0))
        sites.policy_path(0).touch()
    assert MUST_REFRESH in sites.outcome(**SEX_BY_DEATH)
    # A release that the node makes for another study must not open the way.
    assert sites.run(**OTHER_COLUMN).n == 181
    assert MUST_REFRESH in sites.outcome(**SEX_BY_DEATH)

    assert "whole records" in operate(cli, sites, "refresh", "--yes")[1]
    assert sites.run(**SEX_BY_DEATH).n == 181


@pytest.mark.slow
@on_a_stock_node
def test_upgraded_nodes_that_share_a_log_can_each_refresh(deploy, cli):
    sites = answered_long_ago(deploy, shared_log=True)
    for site in sites.numbers:
        sites.data_path(site).touch()
    assert MUST_REFRESH in sites.outcome(**SEX_BY_DEATH)
    for site in sites.numbers:
        assert operate(cli, sites, "refresh", "--yes", site=site)[0] == 0
    assert sites.run(**SEX_BY_DEATH).n == 180
