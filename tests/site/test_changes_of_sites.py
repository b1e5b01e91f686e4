"""A stock node's operator accepts one change of sites, and edits no policy."""

import io

import numpy as np
import pytest

from tests.support.federation import Federation, levels, pinning, records

TABLES = np.random.default_rng(3).poisson(12, (5, 2, 2))
RULES = 'format = 2\ncolumns = ["x", "y"]\nmethods = ["table"]\n'
STUDY = {"method": "table", "variables": levels((2, 2))}
ADVICE = "`fedchi2 site accept --node-config`"


class Nodes:
    """Five stock nodes, of which the first four have answered the study."""

    def __init__(self, cli, min_cell):
        self.cli = cli
        self.study = STUDY | ({"min_cell": min_cell} if min_cell else {})
        policy = RULES + (f"min-cell = {min_cell}\n" + pinning((2, 2)) if min_cell else "")
        self.sites = Federation([records(table) for table in TABLES], policy)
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
