"""Several data sets under one log: stock nodes in one folder, and an app that has more than one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.clientapp import ClientApp

from fedchi2_flwr import FedChi2Client, with_fedchi2
from tests.support.protocols import Stock, only_on
from tests.support.releases import (
    FILES,
    LEVELS,
    PATIENTS,
    RULES,
    SEX_BY_DEATH,
    as_csv,
    operate,
    patients,
)

pytestmark = only_on(Stock, because="a site of a federation has one file, and a folder of its own")
OTHER_DATA = "other data than its data release"


def share_a_log(sites):
    for config in sites._nodes.configs.values():
        config["log-path"] = str(sites.log_path(0))


def supply(sites, client):
    sites._nodes.client = with_fedchi2(ClientApp(), lambda context: client(context.node_id))
    for config in sites._nodes.configs.values():
        del config["data-path"]


def refresh_supplied(cli, sites, *options):
    config = f"policy-path='{sites.policy_path(0)}' log-path='{sites.log_path(0)}'"
    return cli("site", "refresh", "--node-config", config, "--yes", *options).returncode


def table_of(*frames):
    pooled = pd.concat(frames)
    return pd.crosstab(pooled.sex, pooled.died).to_numpy().tolist()


def answered(sites):
    return np.asarray(sites.run(**SEX_BY_DEATH).table.counts).tolist()


def test_nodes_that_share_a_log_each_have_their_own_releases(deploy, cli):
    # With so few columns, the records of any two hospitals look much alike.
    frames = [own[["sex", "died"]] for own in PATIENTS]
    sites = deploy(list(map(as_csv, frames)), RULES)
    share_a_log(sites)
    assert answered(sites) == table_of(*frames)

    sites.data_path(1).write_text(as_csv(frames[1], frames[0][:1]))
    assert answered(sites) == table_of(*frames)
    assert "in only 1 record" in operate(cli, sites, "refresh", "--yes", site=1)[1]
    assert "2 other data set(s)" in operate(cli, sites, "status", site=1)[1]

    sites.data_path(1).write_text(as_csv(frames[1], frames[0][:9]))
    assert operate(cli, sites, "refresh", "--yes", site=1)[0] == 0
    assert answered(sites) == table_of(*frames, frames[0][:9])


def test_a_later_export_under_another_path_is_no_other_data_set(deploy, cli):
    sites = deploy(FILES, RULES)
    share_a_log(sites)
    sites.run(**SEX_BY_DEATH)
    sites._nodes.configs[1]["data-path"] = "later.csv"
    for added, status in ((1, 2), (30, 0)):
        Path("later.csv").write_text(as_csv(PATIENTS[1], patients(added, 9)))
        assert OTHER_DATA in sites.outcome(**SEX_BY_DEATH)
        assert operate(cli, sites, "refresh", "--yes", site=1)[0] == status
    assert answered(sites) == table_of(*PATIENTS, patients(30, 9))


@pytest.mark.slow
def test_apps_that_share_a_log(deploy, cli):
    sites = deploy(FILES, RULES + "subgroups = true")
    share_a_log(sites)
    held = list(PATIENTS)
    supply(sites, lambda node: FedChi2Client.from_records(held[node]))
    assert answered(sites) == table_of(*PATIENTS)
    for added, status in ((1, 2), (30, 0)):
        held[2] = pd.concat([PATIENTS[2], patients(added, 9)])
        assert OTHER_DATA in sites.outcome(**SEX_BY_DEATH)
        assert refresh_supplied(cli, sites) == status
    assert answered(sites) == table_of(*held)
    # A model has several rounds, and each must find the same release.
    model = {"y": "died", "columns": ["sex"], "variables": SEX_BY_DEATH["variables"], "min_cell": 5}
    assert sites.run(analysis="regression", **model).findings[0].n == 210


@pytest.mark.slow
def test_an_app_can_supply_different_records_in_turn(deploy, cli):
    sites = deploy(FILES, RULES)
    held = list(PATIENTS)
    supply(sites, lambda node: FedChi2Client.from_records(held[node]))
    other = patients(60, 9)
    assert answered(sites) == table_of(*held)
    held[0] = other
    assert "refresh --also" in sites.outcome(**SEX_BY_DEATH)
    assert refresh_supplied(cli, sites, "--also") == 0
    for own in (PATIENTS[0], other, PATIENTS[0], other):
        held[0] = own
        assert answered(sites) == table_of(*held)

    one_more = pd.concat([other, patients(1, 8)])
    # No whole record is as it was, but the study's own columns differ in one.
    for changed in (one_more, one_more.assign(bmi=one_more.bmi + 50)):
        held[0] = changed
        assert OTHER_DATA in sites.outcome(**SEX_BY_DEATH)
        assert refresh_supplied(cli, sites) == 2

    held[0] = one_more
    assert OTHER_DATA in sites.outcome(**SEX_BY_DEATH)
    assert refresh_supplied(cli, sites, "--also") == 2


@pytest.mark.slow
def test_other_records_are_refused_if_a_subgroup_is_nearly_the_same(deploy):
    sites = deploy(FILES, RULES + "subgroups = true")
    held = list(PATIENTS)
    supply(sites, lambda node: FedChi2Client.from_records(held[node]))
    sites.run(**SEX_BY_DEATH, where="bmi > 28")
    heavy = PATIENTS[0].query("bmi > 28")
    held[0] = pd.concat([heavy, heavy[:1], patients(100, 9).assign(bmi=10)])
    assert OTHER_DATA in sites.outcome(**SEX_BY_DEATH, where="bmi > 28")


@pytest.mark.slow
def test_an_app_can_supply_arrays_of_different_shapes_in_turn(deploy):
    sites = deploy(FILES, RULES)
    small, large = np.array([[20, 30], [25, 15]]), np.array([[20, 30], [9, 15], [40, 8]])
    supply(sites, lambda node: FedChi2Client(lambda: table))
    study = {"x": None, "method": "table", "min_cell": 5}
    for table in (small, large, small):
        assert sites.run(**study, shape=table.shape).n == 3 * table.sum()
    table = np.vstack([small, [0, 1]])
    assert OTHER_DATA in sites.outcome(**study, shape=table.shape)


@pytest.mark.slow
def test_an_app_can_supply_arrays_that_are_far_apart_in_turn(deploy):
    sites = deploy(FILES, RULES)
    first, second = np.array([[200, 30], [250, 45]]), np.array([[120, 110], [140, 155]])
    supply(sites, lambda node: FedChi2Client(lambda: table))
    study = {"x": None, "shape": (2, 2), "method": "table", "min_cell": 5}
    for table in (first, second, first):
        assert np.array_equal(sites.run(**study).table.counts, 3 * table)
    # A table that has only grown, or been emptied, is no other data set.
    for table in (first + 20, 3 * first + second, 0 * first):  # noqa: B007
        assert OTHER_DATA in sites.outcome(**study)


@pytest.mark.slow
def test_an_app_can_load_only_a_studys_columns(deploy, cli):
    sites = deploy(FILES, RULES)
    held = list(PATIENTS)
    supply(sites, lambda node: FedChi2Client.from_records(held[node][[x, "died"]]))
    studies = {
        x: SEX_BY_DEATH | {"x": x, "variables": {name: LEVELS[name] for name in (x, "died")}}
        for x in ("sex", "hiv")
    }
    for x in ("sex", "hiv", "sex"):
        pooled = pd.concat(held)
        counts = sites.run(**studies[x]).table.counts
        assert np.array_equal(counts, pd.crosstab(pooled[x], pooled.died))

    # Each refresh is compared with the other data set too, in the column that they share.
    for x, added, status in (("sex", 10, 0), ("hiv", 11, 2), ("hiv", 10, 0)):
        held[0] = pd.concat([PATIENTS[0], patients(20, 9)[:added]])
        assert OTHER_DATA in sites.outcome(**studies[x])
        assert refresh_supplied(cli, sites) == status
    for x in ("sex", "hiv"):
        assert sites.run(**studies[x]).n == 190


def test_a_policy_can_drop_a_column_of_an_apps_records(deploy):
    sites = deploy(FILES, RULES)
    supply(sites, lambda node: FedChi2Client.from_records(PATIENTS[node]))
    assert answered(sites) == table_of(*PATIENTS)
    sites.policy_path(0).write_text(f"format = 2\ncolumns = ['sex', 'died']\n{RULES}")
    assert answered(sites) == table_of(*PATIENTS)


def test_an_apps_renamed_column_is_no_further_one(deploy):
    sites = deploy(FILES, RULES + "subgroups = true")
    held = list(PATIENTS)
    supply(sites, lambda node: FedChi2Client.from_records(held[node]))
    sites.run(**SEX_BY_DEATH)
    for site in range(3):
        held[site] = held[site].rename(columns={"died": "death"})
        policy = sites.policy_path(site)
        policy.write_text(policy.read_text().replace("died", "death"))
    renamed = {"y": "death", "variables": {"sex": LEVELS["sex"], "death": LEVELS["died"]}}
    assert OTHER_DATA in sites.outcome(**SEX_BY_DEATH | renamed)


@pytest.mark.parametrize("x", ["sex", "gender"])
def test_a_renamed_column_does_not_hide_a_corrected_record(deploy, x):
    both = [as_csv(frame.assign(death=frame.died, gender=frame.sex)) for frame in PATIENTS]
    sites = deploy(both, RULES + "subgroups = true")
    held = list(PATIENTS)
    supply(sites, lambda node: FedChi2Client.from_records(held[node]))
    sites.run(**SEX_BY_DEATH)
    held[:] = [frame.rename(columns={"died": "death", "sex": x}) for frame in PATIENTS]
    held[0].loc[0, "death"] = "yes" if held[0].death[0] == "no" else "no"
    renamed = {"x": x, "y": "death", "variables": {x: LEVELS["sex"], "death": LEVELS["died"]}}
    assert OTHER_DATA in sites.outcome(**SEX_BY_DEATH | renamed)


def test_a_file_at_a_new_path_is_never_guessed_at(deploy, cli):
    sites = deploy(FILES, RULES)
    sites.run(**SEX_BY_DEATH)
    sites._nodes.configs[0]["data-path"] = "later.csv"
    # No whole record is as it was, since one column has changed for all.
    later = pd.concat([PATIENTS[0].assign(bmi=99), patients(6, 9)])
    for frame in (patients(900, 8), later):
        Path("later.csv").write_text(as_csv(frame))
        assert OTHER_DATA in sites.outcome(**SEX_BY_DEATH)

    status, said = operate(cli, sites, "refresh", "--also", "--yes")
    assert status == 0
    assert "If they are not" in said
    assert "the 6 records in which they differ" in said
    assert answered(sites) == table_of(later, *PATIENTS[1:])

    Path("later.csv").write_text(as_csv(later[:-5]))
    assert "in only 1 record" in operate(cli, sites, "refresh", "--yes")[1]
    assert "has a data release already" in operate(cli, sites, "refresh", "--also", "--yes")[1]


@pytest.mark.parametrize("options", [(), ("--also",)])
def test_nodes_that_share_a_log_can_each_refresh_before_their_first_run(deploy, cli, options):
    sites = deploy([as_csv(own[["sex", "hiv", "died"]]) for own in PATIENTS], RULES)
    share_a_log(sites)
    for site in range(3):
        status, said = operate(cli, sites, "refresh", "--yes", *options, site=site)
        assert status == 0
        assert ("refresh --also" in said) == (site > 0 and not options)
    for _ in range(2):
        assert answered(sites) == table_of(*PATIENTS)


def test_another_cohort_can_be_close_in_one_column(deploy, cli):
    sites = deploy(FILES, RULES)
    sites.run(**SEX_BY_DEATH)
    other = patients(61, 9).assign(sex=[*PATIENTS[0].sex, "f"])
    Path("other.csv").write_text(as_csv(other))
    sites._nodes.configs[0]["data-path"] = "other.csv"
    status, said = operate(cli, sites, "refresh", "--yes")
    assert status == 2
    assert "refresh --also" in said
    status, said = operate(cli, sites, "refresh", "--also", "--yes")
    assert status == 0
    assert "in only 1 record in 'sex'" in said
    assert answered(sites) == table_of(other, *PATIENTS[1:])


def test_a_refresh_names_an_answered_column_that_is_gone(deploy, cli):
    sites = deploy(FILES, RULES)
    sites.run(**SEX_BY_DEATH)
    sites.data_path(0).write_text(as_csv(PATIENTS[0].rename(columns={"died": "death"})))
    sites.policy_path(0).write_text(sites.policy_path(0).read_text().replace("died", "death"))
    _, said = operate(cli, sites, "refresh", "--yes")
    assert "answered on 'died', which the new data lack" in said
    assert "1 of its studies could not be compared" in said
    assert "shows nothing" not in said
