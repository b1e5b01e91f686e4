"""Several data sets under one log: stock nodes in one folder, and an app that has more than one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.clientapp import ClientApp

from fedchi2_flwr import FedChi2Client, with_fedchi2
from tests.support.protocols import Stock, only_on
from tests.support.releases import FILES, PATIENTS, RULES, SEX_BY_DEATH, as_csv, operate, patients

pytestmark = only_on(Stock, because="a site of a federation has one file, and a folder of its own")
OTHER_DATA = "other data than its data release"


def share_a_log(sites):
    for config in sites._nodes.configs.values():
        config["log-path"] = str(sites.log_path(0))


def supply(sites, client):
    sites._nodes.client = with_fedchi2(ClientApp(), lambda context: client(context.node_id))
    for config in sites._nodes.configs.values():
        del config["data-path"]


def refresh_supplied(cli, sites):
    config = f"policy-path='{sites.policy_path(0)}' log-path='{sites.log_path(0)}'"
    return cli("site", "refresh", "--node-config", config, "--yes").returncode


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
def test_an_app_can_supply_different_records_in_turn(deploy):
    sites = deploy(FILES, RULES)
    held = list(PATIENTS)
    supply(sites, lambda node: FedChi2Client.from_records(held[node]))
    other = patients(100, 9)
    for own in (PATIENTS[0], other, PATIENTS[0], other):
        held[0] = own
        assert answered(sites) == table_of(*held)

    one_more = pd.concat([other, patients(1, 8)])
    # No whole record is as it was, but the study's own columns differ in one.
    for changed in (one_more, one_more.assign(bmi=one_more.bmi + 50)):
        held[0] = changed
        assert OTHER_DATA in sites.outcome(**SEX_BY_DEATH)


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
