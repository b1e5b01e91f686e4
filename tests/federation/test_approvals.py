from pathlib import Path

import numpy as np
import pytest

from fedchi2_flwr import InputError, ProtocolError
from fedchi2_flwr.federation import approval_screen
from fedchi2_flwr.federation.status import status_of
from tests.support.consortium import NAMES, OPEN_POLICY, Consortium
from tests.support.federation import Federation, pinning, records

TABLES = np.random.default_rng(0).poisson(9, (4, 2, 2))
STUDY = 'x = "x"\ny = "y"\nmin-cell = 5\nmissing = ["?"]\n' + pinning((2, 2))
SETTINGS = {"min_cell": 5, "missing": ["?"]}


@pytest.fixture
def sites():
    Path("study.toml").write_text(STUDY)
    return Consortium(TABLES)


def test_an_unapproved_study_waits_and_runs_once_approved(sites, cli):
    terms = sites.inquiry(**SETTINGS).terms
    for _ in range(2):
        with pytest.raises(ProtocolError, match=f"and Davos refused: study {terms.id} waits"):
            sites.inquiry(**SETTINGS).run()
    assert sites.released() == []
    (line,) = cli("site", "studies", "Chur").stdout.splitlines()
    assert line.startswith(f"{terms.id}  waiting")
    assert line.endswith("Ada, 4 sites, exact: 'x', 'y'")
    for name, study in zip(NAMES, ["study.toml", terms.id] * 2, strict=True):
        assert cli("site", "approve", name, study, "--yes").returncode == 0
    assert sites.inquiry(**SETTINGS).run().n == TABLES.sum()


def test_the_screen_says_who_asks_what_of_whom_and_approves_nothing_unasked(
    sites, cli, monkeypatch
):
    monkeypatch.setattr("sys.stdin.readline", lambda: "\n")
    shown = cli("site", "approve", "Chur", "study.toml")
    text = " ".join(shown.stdout.split())
    for part in (
        "Ada",
        "Aarau, Basel, Chur, and Davos",
        "'r0' and 'r1'",
        "'?'",
        "the row and column totals",
        "from 1 to 4 are withheld",
        "signs of a misread file; ",
    ):
        assert part in text
    # One printed page.
    assert len(shown.stdout.splitlines()) <= 45
    assert (shown.returncode, sites.sites["Chur"].approvals.entries()) == (2, {})


def test_the_analysts_text_cannot_draw_on_the_screen(sites, cli):
    Path("study.toml").write_text(STUDY.replace('"?"', r'"\u001b[2J\nWho asks"'))
    shown = cli("site", "approve", "Chur", "study.toml", "--yes").stdout
    assert "\x1b" not in shown
    assert shown.count("\nWho asks") == 1


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("min-cell = 5", "", "set min_cell to 5"), ('y = "y"', 'y = "id"', "not allow column 'id'")],
)
def test_an_approval_cannot_override_the_policy(sites, cli, old, new, reason):
    Path("study.toml").write_text(STUDY.replace(old, new))
    refused = cli("site", "approve", "Chur", "study.toml", "--yes")
    assert (refused.returncode, reason in refused.stderr) == (2, True)


def test_an_approval_expires(sites):
    sites.approve(days=1e-9, **SETTINGS)
    with pytest.raises(ProtocolError, match="has expired"):
        sites.inquiry(**SETTINGS).run()


@pytest.mark.parametrize(
    ("replies_before", "released"),
    [(1, []), (2, ["masked values"])],
    ids=["before-the-upload", "before-the-keepers-work"],
)
def test_a_revocation_takes_effect_even_within_a_run(
    sites, cli, monkeypatch, replies_before, released
):
    relay = sites.relay

    def revoking_relay(site, data):
        if [name for name, _, _ in sites.traffic].count(site) == replies_before and site == "Aarau":
            assert cli("site", "revoke", "Aarau", "study.toml").returncode == 0
        return relay(site, data)

    monkeypatch.setattr(sites, "relay", revoking_relay)
    with pytest.raises(ProtocolError, match="Aarau refused: the site has revoked"):
        sites.run(**SETTINGS)
    assert [entry["what"] for entry in sites.log("Aarau") if "what" in entry] == released


def test_a_policy_can_allow_any_study_on_its_pinned_variables():
    sites = Consortium(TABLES, 'format = 2\ncolumns = ["x", "y"]\n' + pinning((2, 2)))
    assert sites.inquiry().run().n == TABLES.sum()
    with pytest.raises(ProtocolError, match="waits"):
        sites.inquiry(missing=["r0"]).run()
    Path("Chur/policy.toml").write_text('format = 2\ncolumns = ["x", "y"]')
    with pytest.raises(ProtocolError, match=r"^Chur refused: study \w+ waits"):
        sites.inquiry().run()


def test_approval_does_not_allow_the_same_columns_without_one_site():
    sites = Consortium(TABLES, OPEN_POLICY)
    sites.run()
    with pytest.raises(ProtocolError, match="would show too much"):
        sites.run(participants=NAMES[:3])


def test_a_stock_node_cannot_use_a_policy_that_requires_approval():
    outcome = Federation([records(table) for table in TABLES], OPEN_POLICY).outcome()
    assert "requires approval" in outcome


def test_status_tells_a_busy_site_from_one_that_has_gone(sites, monkeypatch):
    deliver = sites.deliver

    def without_two(messages, timeout):
        del sites.responders["Davos"]
        return deliver({name: messages[name] for name in sites.online() - {"Basel"}}, timeout)

    monkeypatch.setattr(sites, "deliver", without_two)
    states = {
        site.name: (site.online, site.busy) for site in status_of(sites.analyst(), sites, None)
    }
    assert states.pop("Basel") == (True, True)
    assert states.pop("Davos") == (False, False)
    assert set(states.values()) == {(True, False)}


def test_status_asks_for_a_verdict_and_reads_no_record(sites):
    terms = sites.approve(**SETTINGS)
    sites.sites["Basel"].approvals.revoke(terms)
    del sites.responders["Davos"]
    for name in NAMES:
        Path(f"{name}.csv").unlink()
    statuses = status_of(sites.analyst(), sites, terms)
    assert [(s.online, s.accepts) for s in statuses] == [
        (True, True),
        (True, False),
        (True, True),
        (False, None),
    ]
    assert statuses[0].version == "0.1.0"
    assert [entry["event"] for entry in sites.log("Aarau")] == ["received"]


def test_damaged_approvals_approve_nothing(sites):
    sites.approve(**SETTINGS)
    path = Path("Chur/approvals.jsonl")
    path.write_text("nonsense\n" + path.read_text())
    with pytest.raises(ProtocolError, match="Chur refused: the site could not answer"):
        sites.inquiry(**SETTINGS).run()


@pytest.mark.parametrize("change", [{"participants": NAMES[:3]}, {"min_cell": 1000}, "revoked"])
def test_without_required_approval_some_studies_still_need_it(change):
    sites = Consortium(TABLES, 'format = 2\nmin-cell = 5\ncolumns = ["x", "y"]\n' + pinning((2, 2)))
    if change == "revoked":
        sites.sites["Chur"].approvals.revoke(sites.inquiry(min_cell=5).terms)
        change = {"colluding": 1 / 3}
    with pytest.raises(ProtocolError, match="waits"):
        sites.inquiry(**{"min_cell": 5, **change}).run()


def test_an_approval_ends_when_a_member_that_it_names_is_removed(sites):
    terms = sites.approve(**SETTINGS)
    sites.coordinator.remove("Davos")
    sites.join()
    assert sites.sites["Chur"].approvals.state(terms) == "ended"


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"variables": {}}, "published as a category"),
        ({"method": "sketch", "seed": 7}, "seed = 7"),
        ({"epsilon": 1}, "in each run"),
        ({"variables": {"x": {"edges": [50.00000000001]}}}, "exactly 50.00000000001"),
        ({"participants": NAMES[:3]}, "the third site's own"),
        (
            {
                "trend": True,
                "variables": {"x": {"levels": [1, 2, 3], "scores": [0, 1, 1000]}, "y": [0, 1]},
            },
            "spell out",
        ),
    ],
)
def test_the_screen_shows_the_analysts_choices(settings, shown):
    sites = Consortium(TABLES, OPEN_POLICY)
    assert shown in str(approval_screen.sections(sites.sites["Chur"], sites.approve(**settings)))


def test_a_level_that_cannot_be_stored_is_refused(sites):
    with pytest.raises(InputError, match="finite"):
        sites.inquiry(variables={"x": [1, float("nan")], "y": [0, 1]})


def test_the_screen_warns_of_another_approved_study_on_a_column(sites):
    first = sites.approve(**SETTINGS)
    assert "other question" not in str(approval_screen.sections(sites.sites["Chur"], first))
    second = sites.inquiry(x="y", y="x", **SETTINGS).terms
    assert "approved 1 other question" in str(approval_screen.sections(sites.sites["Chur"], second))


def test_revoking_names_the_approvals_that_remain_on_its_columns(sites, cli):
    sites.approve(**SETTINGS)
    other = sites.approve(method="table", **SETTINGS)
    assert f"still approved: {other.id}." in cli("site", "revoke", "Chur", "study.toml").stdout
