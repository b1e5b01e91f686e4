"""A stock node's operator accepts one change of sites, and edits no policy."""

import io

import numpy as np
import pytest

from tests.support.federation import Federation, levels, pinning, records

TABLES = np.random.default_rng(3).poisson(12, (5, 2, 2))
RULES = 'format = 2\ncolumns = ["x", "y"]\nmethods = ["table"]\n'
STUDY = {"method": "table", "variables": levels((2, 2))}
ADVICE = "`fedchi2 site accept --node-config`"
OTHERS_PATIENTS = "not your patients"
OWN_COUNTS = "this node's own counts"


class Nodes:
    """Five stock nodes, of which the first four have answered the study."""

    def __init__(self, cli, min_cell, log=None):
        self.cli = cli
        self.study = STUDY | ({"min_cell": min_cell} if min_cell else {})
        policy = RULES + (f"min-cell = {min_cell}\n" + pinning((2, 2)) if min_cell else "")
        self.sites = Federation([records(table) for table in TABLES], policy)
        if log:
            for config in self.sites.configs.values():
                config["log-path"] = log
        self.sites.run(offline=[4], **self.study)

    def outcome(self, *offline):
        return self.sites.outcome(offline=offline, **self.study)

    def table(self, *offline):
        return self.sites.run(offline=offline, **self.study).table.counts

    def command(self, node, *options):
        config = self.sites.configs[node]
        text = " ".join(f'{key}="{config[key]}"' for key in ("policy-path", "log-path"))
        return self.cli("site", "accept", "--node-config", text, *options)

    def accept(self, *nodes):
        for node in nodes:
            finished = self.command(node, "--yes")
            assert finished.returncode == 0, finished.stderr
        return " ".join(finished.stdout.split())

    def restart(self, first, second):
        """Give two nodes each other's id, so that neither has the one in its log."""
        configs = self.sites.configs
        configs[first], configs[second] = configs[second], configs[first]


@pytest.fixture
def nodes(cli, monkeypatch):
    # Without --yes, the operator gives no answer.
    monkeypatch.setattr("sys.stdin", io.StringIO())
    return Nodes(cli, min_cell=5)


@pytest.mark.parametrize("min_cell", [5, pytest.param(0, marks=pytest.mark.slow)])
def test_a_fifth_node_joins_once_the_others_have_followed_the_advice(cli, min_cell):
    nodes = Nodes(cli, min_cell)
    assert ADVICE in nodes.outcome()
    said = nodes.accept(0, 1, 2)
    assert "New in it: node 4." in said
    assert ADVICE in nodes.outcome()
    nodes.accept(3)
    for _ in range(2):
        assert np.array_equal(nodes.table(), TABLES.sum(axis=0))
    (entry,) = [entry for entry in nodes.sites.log() if entry["event"] == "changed"]
    assert entry["sites"] == [0, 1, 2, 3, 4]

    # From now on the fifth is protected like any other.
    assert ADVICE in nodes.outcome(4)


@pytest.mark.slow
def test_only_the_change_that_was_shown_is_accepted(nodes):
    assert ADVICE in nodes.outcome(3, 4)
    assert "Missing from it: node 3." in nodes.accept(0, 1, 2)
    assert ADVICE in nodes.outcome(2, 4)
    assert ADVICE in nodes.outcome()
    assert np.array_equal(nodes.table(3, 4), TABLES[:3].sum(axis=0))


@pytest.mark.slow
def test_an_acceptance_ends_when_the_node_answers_with_other_sites(nodes):
    """The site that was to leave may have answered from other records meanwhile."""
    nodes.outcome(3, 4)
    nodes.accept(0, 1, 2)
    nodes.table(4)
    assert ADVICE in nodes.outcome(3, 4)


@pytest.mark.slow
def test_an_acceptance_outlasts_a_restart_and_is_then_held_to_the_new_ids(nodes):
    nodes.outcome(3, 4)
    nodes.accept(0, 1, 2)
    nodes.restart(0, 1)
    assert ADVICE in nodes.outcome()
    assert "had another id" in nodes.command(0).stdout
    assert np.array_equal(nodes.table(3, 4), TABLES[:3].sum(axis=0))
    assert ADVICE in nodes.outcome(2, 4)
    assert "Missing from it: node 2." in nodes.accept(0)


@pytest.mark.slow
def test_nothing_is_accepted_without_a_refusal_or_without_a_yes(nodes):
    assert "has refused no change of sites" in nodes.command(0, "--yes").stderr
    nodes.outcome()
    assert "not confirmed" in nodes.command(0).stderr
    assert "only for a federation" in nodes.command(0, "--for", "west", "--yes").stderr
    assert "changed" not in [entry["event"] for entry in nodes.sites.log()]
    nodes.accept(0)
    assert "has refused no change of sites" in nodes.command(0, "--yes").stderr


@pytest.mark.slow
def test_the_operator_hears_when_several_changes_give_the_nodes_own_table(nodes):
    remainder = -2 * TABLES[:4].sum(axis=0)
    screens = []
    for down in (3, 2, 1):
        assert ADVICE in nodes.outcome(down, 4)
        screens.append(nodes.accept(*(node for node in (3, 2, 1, 0) if node != down)))
        remainder += nodes.table(down, 4)
    assert np.array_equal(remainder, TABLES[0])
    first, second, third = screens
    assert OTHERS_PATIENTS in first
    assert "earlier results give" not in first
    assert "the counts of node 2 and node 3." in second
    assert "earlier results give the counts of this node and node 1 together" in second
    assert f"earlier results give {OWN_COUNTS}" in third
    assert OTHERS_PATIENTS not in third


def test_a_node_with_a_new_id_cannot_say_whose_counts_show(nodes):
    nodes.restart(0, 1)
    nodes.outcome(3, 4)
    said = nodes.accept(0)
    assert f"may be {OWN_COUNTS}" in said
    assert OTHERS_PATIENTS not in said


@pytest.fixture
def sharing(cli):
    return Nodes(cli, min_cell=5, log="shared.jsonl")


def test_on_a_shared_log_an_acceptance_covers_no_other_change_of_its_size(sharing):
    sharing.outcome(3, 4)
    said = sharing.accept(0)
    assert ADVICE in sharing.outcome(2, 4)
    assert np.array_equal(sharing.table(3, 4), TABLES[:3].sum(axis=0))
    assert ADVICE in sharing.outcome(2, 4)
    assert "Missing from it: node 3." in said
    assert "shared by node 3" in said
    assert OTHERS_PATIENTS not in said


@pytest.mark.slow
def test_nodes_that_share_a_log_keep_their_acceptance_under_new_ids(sharing):
    sharing.outcome(3, 4)
    sharing.accept(0)
    configs = sharing.sites.configs
    configs |= {node + 5: configs[node] for node in range(4)}
    old_ids = range(5)
    assert np.array_equal(sharing.table(*old_ids, 8), TABLES[:3].sum(axis=0))
    assert ADVICE in sharing.outcome(*old_ids, 7)
