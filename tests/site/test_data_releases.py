"""A site's data releases: making, naming, refreshing and losing them, on both protocols."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.clientapp import ClientApp

from fedchi2_flwr import FedChi2Client, result_from_json, with_fedchi2
from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.reading.reader import read
from fedchi2_flwr.reading.records import Wanted
from fedchi2_flwr.site import data_log
from fedchi2_flwr.site.gate import Gate
from fedchi2_flwr.site.policy import read_policy
from fedchi2_flwr.site.record_changes import changes
from fedchi2_flwr.study.origin import Reading
from tests.support.protocols import RESULT, Federated, Stock, only_on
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

DAY = "2026-03-01"
OWN = PATIENTS[0]
HIV_BY_DEATH = SEX_BY_DEATH | {"x": "hiv", "variables": {n: LEVELS[n] for n in ("hiv", "died")}}
in_a_federation = only_on(Federated, because="approvals and site.toml are a federation's")
on_a_stock_node = only_on(Stock, because="only a stock node has an app and a node config")
on_one_protocol = only_on(Federated, because="the command compares alike on both")


@pytest.fixture(autouse=True)
def fixed_day(monkeypatch):
    monkeypatch.setattr(data_log, "today", lambda: DAY)


def folder_of(sites, site=0):
    return Path(f"{sites.log_path(site)}.data")


def refresh(cli, sites, *frames):
    sites.data_path(0).write_text(as_csv(*frames))
    return operate(cli, sites, "refresh", "--yes")


def test_a_refresh_is_answered_from_and_named_in_results_and_the_log(deploy, cli):
    sites = deploy(FILES, RULES)
    assert "No data release yet" in operate(cli, sites, "status")[1]
    assert f"{DAY} at every site" in sites.run(**SEX_BY_DEATH).to_text()
    assert "Nothing has changed" in operate(cli, sites, "refresh", "--yes")[1]

    new = patients(7, 9)
    status, said = refresh(cli, sites, new, OWN)
    assert status == 0
    assert f"7 records differ from release {DAY}: 7 new or corrected, and 0 gone" in said
    assert "shows the counts and means of the 7 records" in said

    result = sites.run(**SEX_BY_DEATH)
    pooled = pd.concat([new, *PATIENTS])
    assert np.array_equal(result.table.counts, pd.crosstab(pooled.sex, pooled.died))
    names = {sites.label(0): f"{DAY}.2", sites.label(1): DAY, sites.label(2): DAY}
    assert result_from_json(result.to_json()).data_releases == names
    assert f"{DAY}.2 at {sites.label(0)}" in " ".join(result.to_text().split())
    assert [entry["data_release"] for entry in sites.log(0, "counted")] == [DAY, f"{DAY}.2"]


def test_a_changed_file_is_pointed_out_to_the_operator_alone(deploy, cli, caplog):
    sites = deploy(FILES, RULES)
    # The first run of a federation is shorter, since its sites recall no earlier one.
    sites.run(**SEX_BY_DEATH)
    first = sites.run(**SEX_BY_DEATH)
    os.utime(sites.data_path(0), (0, 0))
    assert "is unchanged" in operate(cli, sites, "status")[1]

    told = []
    if sites.has_approvals:
        sites.consortium.responders[sites.label(0)]._tell = told.append
    sites.data_path(0).write_text(FILES[0].replace("f,", "m,", 1))
    second = sites.run(**SEX_BY_DEATH)
    notice = f"Changed since data release {DAY}"
    assert notice in operate(cli, sites, "status")[1]
    assert notice in sites.log(0, "noticed")[-1]["detail"]
    assert notice in "".join(told) + caplog.text
    assert (second.notices, second.bytes_up) == (first.notices, first.bytes_up)


@on_one_protocol
def test_a_release_is_private_and_holds_only_what_is_needed(deploy, cli):
    files = [as_csv(own.assign(name="Secret")) for own in PATIENTS]
    sites = deploy(files, RULES + f"columns = {list(OWN)}")
    sites.run(**SEX_BY_DEATH)
    first = folder_of(sites) / f"{DAY}.zip"
    assert (first.stat().st_mode | first.parent.stat().st_mode) & 0o077 == 0
    assert b"Secret" not in first.read_bytes()
    assert b"bmi" in first.read_bytes()

    refresh(cli, sites, OWN, patients(5, 9))
    refresh(cli, sites, OWN, patients(6, 9))
    # The second release never answered, and the first did so on two columns.
    assert sorted(path.stem for path in first.parent.iterdir()) == [DAY, f"{DAY}.3"]
    assert b"bmi" not in first.read_bytes()


@on_one_protocol
def test_a_refresh_is_compared_with_every_release_that_answered(deploy, cli):
    sites = deploy(FILES, RULES)
    sites.run(**SEX_BY_DEATH)
    assert refresh(cli, sites, OWN, patients(10, 9))[0] == 0
    sites.run(**SEX_BY_DEATH)
    status, said = refresh(cli, sites, OWN, patients(1, 9))
    assert status == 2
    assert f"differ from release {DAY} in only 1 record" in said
    # The advice is to wait until five differ, and then from each release.
    assert refresh(cli, sites, OWN, patients(15, 9))[0] == 0


@on_one_protocol
def test_a_large_change_does_not_hide_a_small_one(deploy, cli):
    sites = deploy(FILES, RULES)
    sites.run(**TABLE1)
    one_corrected = OWN.assign(bmi=OWN.bmi + 1)
    one_corrected.loc[OWN.index[OWN.hiv == "no"][0], "hiv"] = "yes"
    assert "in only 1 record in 'hiv'" in refresh(cli, sites, one_corrected)[1]

    respelt = OWN.assign(bmi=OWN.bmi.map("{:.2f}".format), sex=OWN.sex.str.upper())
    assert "in only 1 record," in refresh(cli, sites, respelt, patients(1, 9))[1]

    one_weighed = patients(10, 9).assign(bmi=[31.7] + [None] * 9)
    status, said = refresh(cli, sites, OWN, one_weighed)
    assert status == 0
    assert "Fewer than 5 of those have a value in 'bmi'" in said


def test_records_are_compared_as_multisets():
    def records(frame, **reading):
        return read(frame, Wanted(), Reading(**reading))

    new = pd.concat([OWN[9:], patients(4, 9)]).sample(frac=1, random_state=0)
    for columns in (list(OWN), ["sex", "died"], ["hiv"]):
        net = new.value_counts(columns).sub(OWN.value_counts(columns), fill_value=0)
        expected = net[net > 0].sum(), -net[net < 0].sum()
        assert changes(records(OWN), records(new), columns) == expected

    counts = OWN.value_counts(["sex", "died"]).reset_index()
    assert changes(records(OWN), records(counts, weight="count"), ["sex", "died"]).size == 0


@pytest.mark.slow
def test_a_file_that_never_answered_can_be_mended(deploy, cli, monkeypatch):
    typos = FILES[0] + "x,yse,no,30\n"
    sites = deploy([typos, *FILES[1:]], RULES)
    assert "not among its levels" in sites.outcome(**SEX_BY_DEATH)
    assert not folder_of(sites).exists()

    monkeypatch.setattr(data_log, "today", lambda: "2026-03-09")
    sites.data_path(0).write_text(typos.replace("x,yse", "f,yse"))
    # A later name would tell the analyst whose file had failed.
    assert set(sites.run(**SEX_BY_DEATH).data_releases.values()) == {DAY}

    assert "not among its levels" in sites.outcome(**HIV_BY_DEATH)
    sites.data_path(0).write_text(typos.replace("x,yse", "f,yes"))
    assert "comparing shows nothing" in operate(cli, sites, "refresh", "--yes")[1]
    assert sites.run(**HIV_BY_DEATH).n == 181


@on_one_protocol
@pytest.mark.slow
def test_a_column_that_is_allowed_later_needs_a_refresh(deploy, cli):
    sites = deploy(FILES, [RULES + "columns = ['sex', 'died', 'absent']", RULES, RULES])
    sites.run(**SEX_BY_DEATH)
    policy = sites.policy_path(0)
    policy.write_text(policy.read_text().replace("'absent'", "'absent', 'hiv'"))
    assert "made before its policy allowed 'hiv'" in sites.outcome(**HIV_BY_DEATH)
    assert "It lacks 'hiv'" in operate(cli, sites, "status")[1]
    assert "A study of 'absent' will fail" in operate(cli, sites, "refresh", "--yes")[1]
    assert sites.outcome(**HIV_BY_DEATH) == RESULT


@in_a_federation
@pytest.mark.slow
def test_a_mapping_is_frozen_with_the_records(deploy, cli):
    sites = deploy(FILES, RULES)
    first = sites.run(**SEX_BY_DEATH)
    folder = sites.policy_path(0).parent
    (folder / "map.toml").write_text("format = 1\n[columns.sex]\ncodes = { f = 'm' }\n")
    with (folder / "site.toml").open("a") as settings:
        settings.write("mapping = 'map.toml'\n")
    assert sites.run(**SEX_BY_DEATH).table == first.table
    assert "the settings for reading the file" in operate(cli, sites, "status")[1]
    women = (OWN.sex == "f").sum()
    assert f"{women} records differ" in operate(cli, sites, "refresh", "--yes")[1]


@in_a_federation
def test_a_refresh_ends_the_approvals_whose_columns_change(deploy, cli):
    sites = deploy(FILES, RULES)
    screen = sites.approval_screen(**SEX_BY_DEATH)
    assert "If it changes these columns, the approval ends" in screen
    sites.run(**SEX_BY_DEATH)
    sites.run(**HIV_BY_DEATH)
    sites.approving = False
    folder = sites.policy_path(0).parent
    _, by_hiv = (line.split()[0] for line in cli("site", "studies", folder).stdout.splitlines())

    sites.data_path(0).write_text(as_csv(OWN.assign(hiv="no")))
    shown = " ".join(cli("site", "approve", folder, by_hiv, "--yes").stdout.split())
    assert f"Data release {DAY} of" in shown
    assert f"Changed since data release {DAY}" in shown

    assert f"since their records change: {by_hiv}." in operate(cli, sites, "refresh", "--yes")[1]
    assert sites.outcome(**SEX_BY_DEATH) == RESULT
    assert f"must approve study {by_hiv} again" in sites.outcome(**HIV_BY_DEATH)
    assert cli("site", "approve", folder, by_hiv, "--yes").returncode == 0
    assert sites.outcome(**HIV_BY_DEATH) == RESULT

    # A column that is left out of one release could come back changed in the next.
    assert f"their records change: {by_hiv}." in refresh(cli, sites, OWN.drop(columns="hiv"))[1]


@pytest.mark.slow
def test_a_lost_release_is_never_replaced_by_itself(deploy, cli):
    sites = deploy(FILES, RULES)
    sites.run(**SEX_BY_DEATH)
    refresh(cli, sites, OWN, patients(5, 9))
    sites.run(**SEX_BY_DEATH)
    newest = folder_of(sites) / f"{DAY}.2.zip"
    sound = newest.read_bytes()
    with zipfile.ZipFile(newest) as archive:
        cells = archive.read("0.npy")
    gone = "data release is missing or damaged"

    for damaged in (sound.replace(cells, cells[:-1] + bytes([cells[-1] ^ 1])), sound[:-40]):
        newest.write_bytes(damaged)
        assert gone in sites.outcome(**SEX_BY_DEATH)
    shutil.copy(folder_of(sites) / f"{DAY}.zip", newest)
    assert gone in sites.outcome(**SEX_BY_DEATH)
    newest.write_bytes(sound)
    assert sites.outcome(**SEX_BY_DEATH) == RESULT

    # This is an erasure that cannot wait.
    shutil.rmtree(folder_of(sites))
    assert gone in sites.outcome(**SEX_BY_DEATH)
    assert "so as few as 1 may differ" in refresh(cli, sites, OWN[1:], patients(5, 9))[1]
    status, said = refresh(cli, sites, OWN[1:], patients(15, 9))
    assert (status, "cannot compare with it" in said) == (0, True)
    assert sites.run(**SEX_BY_DEATH).n == 194


@pytest.mark.slow
def test_a_run_stops_if_its_site_refreshes_between_two_rounds(deploy, cli, monkeypatch):
    sites = deploy(FILES, "frozen-data = true")
    contribute = Gate.contribute

    def refreshing_first(gate, current, *arguments, **options):
        if current.request.number == 1 and not sites.log(0, "frozen")[1:]:
            sites.data_path(0).write_text(as_csv(OWN.assign(bmi=30)))
            operate(cli, sites, "refresh", "--yes")
        return contribute(gate, current, *arguments, **options)

    monkeypatch.setattr(Gate, "contribute", refreshing_first)
    assert "new data release during this study" in sites.outcome(x="sex", y="died")
    assert sites.outcome(x="sex", y="died") == RESULT


@on_one_protocol
@pytest.mark.slow
def test_a_site_that_answered_from_its_file_makes_its_own_first_release(deploy, cli):
    rules = "methods = ['table']\n"
    sites = deploy(FILES, rules)
    assert sites.run(**SEX_BY_DEATH).data_releases == {}
    assert "reads its file afresh" in operate(cli, sites, "refresh", "--yes")[1]

    with sites.policy_path(0).open("a") as policy:
        policy.write("frozen-data = true")
    sites.approving = False
    assert sites.run(**SEX_BY_DEATH).data_releases == {sites.label(0): DAY}
    # Without min-cell, the operator is told and nothing is refused.
    status, said = refresh(cli, sites, OWN[1:])
    assert (status, "also answered straight from its file" in said) == (0, True)


@in_a_federation
@pytest.mark.slow
def test_a_repaired_log_forgets_no_answer(deploy, cli):
    sites = deploy(FILES, RULES + "require-approval = true")
    sites.run(**SEX_BY_DEATH)
    log = sites.log_path(0)
    log.write_text(log.read_text().replace('"counted"', '"c0unted"'))
    assert operate(cli, sites, "repair", "--yes")[0] == 0
    assert "in only 1 record" in refresh(cli, sites, OWN[1:])[1]


def test_min_cell_cannot_go_without_frozen_data():
    Path("policy.toml").write_text(f"format = 2\ncolumns = ['x']\n{RULES}frozen-data = false")
    with pytest.raises(SiteError, match="frozen-data cannot be false beside min-cell"):
        read_policy("policy.toml")


FROM_AN_APP = {
    "frame": (FedChi2Client.from_records, SEX_BY_DEATH),
    "labels": (
        lambda own: FedChi2Client.from_labels(own, "sex"),
        {"analysis": "fit", "x": "sex", "variables": {"sex": LEVELS["sex"]}, "min_cell": 5},
    ),
    "array": (
        lambda own: FedChi2Client(lambda: pd.crosstab(own.sex, own.died).to_numpy()),
        {"x": None, "shape": (2, 2), "method": "table", "min_cell": 5},
    ),
}


@pytest.mark.slow
@on_a_stock_node
@pytest.mark.parametrize(("client", "study"), FROM_AN_APP.values(), ids=FROM_AN_APP)
def test_an_apps_data_must_be_those_of_the_release(deploy, cli, client, study):
    sites = deploy(FILES, RULES)
    held = list(PATIENTS)
    sites._nodes.client = with_fedchi2(ClientApp(), lambda context: client(held[context.node_id]))
    config = f"policy-path='{sites.policy_path(0)}' log-path='{sites.log_path(0)}'"
    assert sites.run(**study).n == 180
    held[0] = OWN[::-1]
    assert sites.run(**study).n == 180

    for added, status in ((1, 2), (5, 0)):
        held[0] = pd.concat([OWN, patients(added, 9)])
        assert "other data than its data release" in sites.outcome(**study)
        assert cli("site", "refresh", "--node-config", config, "--yes").returncode == status
    assert sites.run(**study).n == 185
