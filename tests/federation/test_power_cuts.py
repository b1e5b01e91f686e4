"""A site's log and approvals after a crash, an edit or damage. Nothing appears or comes back."""

import os
from pathlib import Path

import numpy as np
import pytest

from fedchi2_flwr import InputError, ProtocolError
from fedchi2_flwr.federation import approval_screen
from fedchi2_flwr.federation.repair import repair
from fedchi2_flwr.journal import Journal, line_of
from fedchi2_flwr.site.history import Past
from fedchi2_flwr.site.site_journal import SiteJournal
from tests.support.consortium import OPEN_POLICY, Consortium
from tests.support.federation import pinning

TABLES = np.random.default_rng(0).poisson(30, (3, 2, 2))
LOG = Path("Chur/fedchi2-log.jsonl")
APPROVALS = Path("Chur/approvals.jsonl")
SPENT = {"event": "spent", "epsilon": 1, "delta": 0}


@pytest.fixture
def sites():
    return Consortium(TABLES, OPEN_POLICY)


def add(path, data):
    with path.open("ab") as file:
        file.write(data)


def zero_the_last_line(path):
    data = path.read_bytes()
    start = data.rindex(b"\n", 0, -1) + 1
    path.write_bytes(data[:start].ljust(len(data), b"\0"))


def test_every_tear_of_an_unacknowledged_entry_recovers():
    line = line_of(**SPENT)
    tears = [line[:cut].ljust(size, b"\0") for cut in (0, 5, 40) for size in (cut, len(line))]
    tears += [bytes(20) + line[20:], line[:-1] + b"\0"]
    journal = SiteJournal(Path("log"))
    for whole, tear in enumerate(tears, 1):
        journal.append(**SPENT)
        add(journal.path, tear)
        assert journal.summary(Past).epsilon == whole
    journal.append(**SPENT)
    assert len(Journal(journal.path).entries()) == len(tears) + 1


def test_the_summary_follows_each_change_of_the_file_at_once():
    journal = SiteJournal(Path("log"))
    path = journal.path

    def replace():
        Path("other").write_bytes(path.read_bytes().replace(b": 1,", b": 1 ,"))
        os.replace("other", path)

    changes = [
        lambda: Journal(path).append(**SPENT),
        lambda: path.write_bytes(path.read_bytes().replace(b'"epsilon": 1', b'"epsilon": 3', 1)),
        lambda: path.write_bytes(path.read_bytes().split(b"\n", 1)[1]),
        lambda: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n").rstrip()),
        replace,
        path.unlink,
    ]
    for number in np.random.default_rng(0).integers(0, len(changes), 60):
        for change in (lambda: journal.append(**SPENT), changes[number]):
            change()
            in_full = sum(entry["epsilon"] for entry in Journal(path).entries())
            assert journal.summary(Past).epsilon == in_full


def test_a_question_parses_only_what_is_new(sites, monkeypatch):
    sites.run()
    added = []
    monkeypatch.setattr(Past, "add", lambda _, entry: added.append(entry))
    before = sum(len(sites.log(name)) for name in sites.sites)
    sites.run()
    assert len(added) == sum(len(sites.log(name)) for name in sites.sites) - before


@pytest.mark.parametrize("has_note", [True, False])
def test_a_study_runs_after_a_power_cut_and_no_budget_returns(sites, has_note):
    sites.run(epsilon=4)
    for path in (LOG, APPROVALS):
        add(path, bytes(300))
        if not has_note:
            Path(f"{path}.end").unlink()
    sites.inquiry(epsilon=4).run()
    with pytest.raises(ProtocolError, match=r"Chur refused: .*privacy budget"):
        sites.run(epsilon=4)


def test_a_revocation_that_was_wiped_out_does_not_bring_the_approval_back(sites, cli):
    chur = sites.sites["Chur"]
    other = sites.approve(method="table")
    chur.approvals.revoke(sites.approve())
    zero_the_last_line(APPROVALS)
    with pytest.raises(ProtocolError, match="Chur refused"):
        sites.inquiry().run()
    with pytest.raises(InputError, match="fedchi2 site repair Chur"):
        chur.approvals.approve(other, 1)

    assert "goes back to waiting" in cli("site", "repair", "Chur", "--yes").stdout
    assert "Nothing was changed" in cli("site", "repair", "Chur").stdout
    with pytest.raises(ProtocolError, match=r"Chur refused: .* waits"):
        sites.inquiry().run()
    sites.run(method="table")


def test_a_damaged_spend_does_not_bring_the_budget_back(sites):
    chur = sites.sites["Chur"]
    sites.run(epsilon=1)
    LOG.write_bytes(LOG.read_bytes().replace(b'"epsilon": 1', b'"epsi\0on": 1'))
    with pytest.raises(ProtocolError, match="Chur refused: the site cannot use its log"):
        sites.run()
    policy = Path("Chur/policy.toml")
    policy.write_text(OPEN_POLICY.replace("true", "false"))
    with pytest.raises(InputError, match="Set require-approval = true"):
        repair(chur, lambda _: None)
    policy.write_text(OPEN_POLICY)

    repair(chur, lambda _: None)
    terms = sites.inquiry().terms
    assert chur.approvals.state(terms) == "waiting"
    assert "may lack an earlier answer" in str(approval_screen.sections(chur, terms))
    sites.run()
    with pytest.raises(ProtocolError, match=r"Chur refused: .*privacy budget"):
        sites.run(epsilon=1)
    policy.write_text(OPEN_POLICY.replace("= 10", "= 11\ntotal-delta = 0.002"))
    sites.run(epsilon=1)


def test_terms_that_cannot_be_decoded_harm_only_their_own_study(sites):
    chur = sites.sites["Chur"]
    damaged = sites.approve()
    APPROVALS.write_text(APPROVALS.read_text().replace("keepers", "kippers"))
    sites.run(method="table")
    assert chur.approvals.state(damaged) is None
    assert len(chur.approved_on_a_column_of(damaged)) == 1
    sites.run()


@pytest.mark.parametrize("part", ["terms", "digest"])
def test_a_damaged_revocation_still_revokes(part):
    sites = Consortium(TABLES, 'format = 2\ncolumns = ["x", "y"]\n' + pinning((2, 2)))
    terms = sites.approve()
    sites.sites["Chur"].approvals.revoke(terms)
    approved, revoked = APPROVALS.read_text().splitlines(keepends=True)
    APPROVALS.write_text(
        approved + revoked.replace("keepers" if part == "terms" else terms.id, "0")
    )
    with pytest.raises(ProtocolError, match="Chur refused: the site has revoked"):
        sites.inquiry().run()


def test_a_lasting_secret_of_nul_bytes_is_not_used(sites):
    node = sites.sites["Chur"].node()
    assert node.secret() == node.secret()
    key = Path(f"{LOG}.key")
    key.write_bytes(bytes(32))
    with pytest.raises(InputError, match="delete it"):
        node.secret()
    key.unlink()
    assert any(node.secret())
