"""A site's log and approvals after a crash, an edit or damage. Nothing appears or comes back."""

import os
from pathlib import Path

import numpy as np
import pytest

from fedchi2_flwr import InputError, ProtocolError
from fedchi2_flwr.federation import approval_screen
from fedchi2_flwr.federation.answering import Responder
from fedchi2_flwr.federation.repair import repair
from fedchi2_flwr.journal import Journal, line_of
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.past import Past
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


def cut_the_last_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


def zero_the_last_line_of_an_earlier_release(path):
    Path(f"{path}.end").unlink()
    zero_the_last_line(path)


def fail_to_sync(_):
    raise OSError(5, "Input/output error")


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
            Path("log.end").unlink(missing_ok=True)
            in_full = sum(entry["epsilon"] for entry in Journal(path).entries())
            assert journal.summary(Past).epsilon == in_full


def test_a_question_parses_only_what_is_new(sites, monkeypatch):
    sites.run()
    added = []
    monkeypatch.setattr(Past, "add", lambda _, entry: added.append(entry))
    before = sum(len(sites.log(name)) for name in sites.sites)
    sites.run()
    assert len(added) == sum(len(sites.log(name)) for name in sites.sites) - before


@pytest.mark.parametrize("is_upgraded", [True, False])
def test_a_study_runs_after_a_power_cut_and_no_budget_returns(sites, is_upgraded):
    sites.run(epsilon=4)
    if is_upgraded:
        for path in (LOG, APPROVALS):
            Path(f"{path}.end").unlink()
            path.touch()
        Responder(sites.sites["Chur"], print)
    for path in (LOG, APPROVALS):
        add(path, bytes(300))
    sites.inquiry(epsilon=4).run()
    with pytest.raises(ProtocolError, match=r"Chur refused: .*privacy budget"):
        sites.run(epsilon=4)


@pytest.mark.parametrize(
    "wipe",
    [zero_the_last_line, zero_the_last_line_of_an_earlier_release, cut_the_last_line],
)
def test_a_revocation_that_was_wiped_out_does_not_bring_the_approval_back(sites, cli, wipe):
    chur = sites.sites["Chur"]
    other = sites.approve(method="table")
    chur.approvals.revoke(sites.approve())
    wipe(APPROVALS)
    with pytest.raises(ProtocolError, match="Chur refused"):
        sites.inquiry().run()
    with pytest.raises(InputError, match="fedchi2 site repair Chur"):
        chur.approvals.approve(other, 1)

    said = " ".join(cli("site", "repair", "Chur", "--yes").stdout.split())
    for words in ("goes back to waiting", "may leave the list", "fedchi2 site studies Chur"):
        assert words in said
    cli("site", "studies", "Chur")
    assert "Nothing was changed" in cli("site", "repair", "Chur").stdout
    with pytest.raises(ProtocolError, match=r"Chur refused: .* waits"):
        sites.inquiry().run()
    sites.run(method="table")


@pytest.mark.parametrize(
    "damage",
    [(b'"epsilon": 1', b'"epsi\0on": 1'), (b'"epsilon": 1', b'"epsilon": 0'), (b"spent", b"spenu")],
)
def test_a_damaged_spend_does_not_bring_the_budget_back(sites, damage):
    chur = sites.sites["Chur"]
    sites.run(epsilon=1)
    LOG.write_bytes(LOG.read_bytes().replace(*damage))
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


def test_a_cap_that_is_set_after_a_repair_is_charged_for_the_lost_lines(sites):
    chur = sites.sites["Chur"]
    policy = Path("Chur/policy.toml")
    sites.run(epsilon=1)
    LOG.write_bytes(LOG.read_bytes().splitlines(keepends=True)[0])
    policy.write_text(OPEN_POLICY.replace("total-epsilon = 10", ""))
    repair(chur, lambda _: None)
    policy.write_text(OPEN_POLICY)
    with pytest.raises(ProtocolError, match="site repair` again"):
        sites.run(epsilon=1)
    assert repair(chur, lambda _: None)
    assert not repair(chur, lambda _: None)
    assert chur.node().past().epsilon == 10
    policy.write_text(OPEN_POLICY.replace("= 10", "= 11\ntotal-delta = 0.002"))
    sites.run(epsilon=1)


@pytest.mark.parametrize("renew", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_new_log_starts_the_total_from_zero(renew):
    node = Node({"log-path": "log"}, 0, virtual=False)
    for _ in range(3):
        node.log(**SPENT)
    renew(Path("log"))
    assert node.past().epsilon == 0
    node.log(**SPENT)
    assert node.past().epsilon == 1


def test_a_log_that_was_shortened_says_what_to_do():
    node = Node({"log-path": "log"}, 0, virtual=False)
    for _ in range(3):
        node.log(**SPENT)
    cut_the_last_line(Path("log"))
    for use in (node.past, lambda: node.log(**SPENT)):
        with pytest.raises(InputError, match=r"on purpose, delete \S*log\.end"):
            use()
    os.unlink("log.end")
    assert node.past().epsilon == 2


def test_a_tear_of_the_very_first_entry_recovers(monkeypatch):
    def tear(journal, *_):
        add(journal.path, bytes(90))
        raise SystemExit

    monkeypatch.setattr(Journal, "_write", tear)
    with pytest.raises(SystemExit):
        SiteJournal(Path("log")).append(**SPENT)
    assert SiteJournal(Path("log")).summary(Past).epsilon == 0


def test_an_approval_that_did_not_reach_the_disk_does_not_hold(sites, monkeypatch):
    approvals = sites.sites["Chur"].approvals
    terms = sites.approve()
    approvals.revoke(terms)
    monkeypatch.setattr(os, "fsync", fail_to_sync)
    with pytest.raises(InputError, match="cannot write"):
        approvals.approve(terms, 1)
    assert approvals.state(terms) == "revoked"
    # As if its writer had been killed before it could sync.
    add(APPROVALS, APPROVALS.read_bytes().splitlines(keepends=True)[0])
    with pytest.raises(InputError, match="cannot read"):
        approvals.state(terms)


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
    text = "keepers" if part == "terms" else terms.id
    APPROVALS.write_text(approved + revoked.replace(text, "0" * len(text)))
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


def test_a_note_that_cannot_be_read_is_not_taken_for_none(monkeypatch):
    def guarded_open(path, *arguments, **keywords):
        if str(path).endswith(".end"):
            raise PermissionError(path)
        return open(path, *arguments, **keywords)

    journal = SiteJournal(Path("log"))
    journal.append(**SPENT)
    monkeypatch.setattr("fedchi2_flwr.site.site_journal.open", guarded_open, raising=False)
    with pytest.raises(InputError, match=r"log\.end cannot be read; give it the owner"):
        journal.summary(Past)
