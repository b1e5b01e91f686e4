"""A site whose folder is put back from a backup, and so forgets what it has answered since."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from fedchi2_flwr.errors import DropoutError, FedChi2Error, MessageError, RefusalError
from fedchi2_flwr.federation import restoring
from fedchi2_flwr.federation.answering import Responder
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.transcript import Transcript
from fedchi2_flwr.wire.federation_messages import MOST_RECALLED
from tests.support.consortium import NAMES, Consortium
from tests.support.federation import pinning, records
from tests.support.operators import STUDY, TABLES, Operators

pytestmark = pytest.mark.slow

FORGOTTEN = "Davos.*lacks a run that it took part in"
WARNING = "replaced an earlier one of this site"


@pytest.fixture
def operators(cli, capsys):
    return Operators(cli, capsys)


def restore(sites, backup):
    shutil.rmtree("Davos")
    shutil.copytree(backup, "Davos")
    sites.responders["Davos"] = Responder(Site("Davos"))


def add_a_patient(operators):
    operators.tables["Davos"] = operators.tables["Davos"] + [[0, 0], [0, 1]]
    Path("Davos.csv").write_text(records(operators.tables["Davos"]))


def run_without_an_upload_of_davos(operators, monkeypatch):
    """Let Davos announce a run that only the others upload in, as an altered analyst can."""
    sites = operators.sites
    deliver = sites.deliver
    exchanges = []

    def lossy(messages, timeout):
        exchanges.append(messages)
        lost = {"Davos"} if len(exchanges) > 1 else set()
        return deliver({name: messages[name] for name in messages.keys() - lost}, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(sites, "deliver", lossy)
        patch.setattr(restoring, "sites_behind", lambda _: [])
        with pytest.raises(DropoutError):
            operators.ask()


def forget_a_release(operators):
    """Leave Davos one patient away from a release that it has answered from and forgotten."""
    shutil.copytree("Davos", "old")
    operators.refresh("Davos")
    operators.run()
    shutil.copytree("Davos", "new")
    restore(operators.sites, "old")
    add_a_patient(operators)
    operators.do("site refresh Davos --yes")
    assert WARNING not in operators.approve("Davos")


def test_nobody_uploads_until_the_operator_has_been_warned(operators):
    forget_a_release(operators)
    uploads = operators.sites.released()
    with pytest.raises(RefusalError, match=FORGOTTEN):
        operators.ask()
    with pytest.raises(RefusalError, match=r"Davos.*folder has replaced another"):
        operators.ask()
    assert operators.sites.released() == uploads
    assert [name for name, screen in operators.run().items() if WARNING in screen] == ["Davos"]
    Path("Davos.csv").write_text(records(operators.tables["Davos"] + 6))
    assert "answered from an earlier folder" in operators.do("site refresh Davos --yes")


def test_a_newer_backup_ends_the_refusal_and_guards_the_patient(operators, cli):
    forget_a_release(operators)
    with pytest.raises(RefusalError, match=FORGOTTEN):
        operators.ask()
    restore(operators.sites, "new")
    assert "in only 1 record" in " ".join(cli("site", "refresh", "Davos", "--yes").stderr.split())
    assert operators.ask().n == sum(operators.tables[name].sum() for name in NAMES) - 1
    assert WARNING not in operators.approve("Davos")


def test_a_folder_that_is_set_up_anew_is_warned_and_not_refused(operators):
    sites = operators.sites
    shutil.rmtree("Davos")
    sites.sites["Davos"] = Site.set_up(Path("Davos"), "Davos", Path("Davos.csv"), ["x", "y"], {})
    sites.responders["Davos"] = Responder(sites.sites["Davos"])
    sites.coordinator.add([sites.sites["Davos"].card], replace=True)
    sites.join()
    assert WARNING in operators.run()["Davos"]


def test_a_backup_that_has_the_release_but_not_its_answer(operators):
    operators.refresh("Davos")
    shutil.copytree("Davos", "old")
    operators.run()
    restore(operators.sites, "old")
    operators.approve("Davos")
    with pytest.raises(RefusalError, match=FORGOTTEN):
        operators.ask()


def test_a_backup_from_before_the_first_release_where_no_approval_is_needed():
    policy = 'format = 2\nrequire-approval = false\nmin-cell = 5\ncolumns = ["x", "y"]\n'
    policy += 'methods = ["table"]\n' + pinning((2, 2))
    sites = Consortium([TABLES[name] for name in NAMES], policy)
    Path("study.toml").write_text(STUDY)
    shutil.copytree("Davos", "old")
    first = sites.inquiry(study="study.toml").run()
    restore(sites, "old")
    for refusal in (FORGOTTEN, "Davos.*waits for the site's approval"):
        with pytest.raises(RefusalError, match=refusal):
            sites.inquiry(study="study.toml").run()
    assert np.array_equal(sites.run(study="study.toml").table.counts, first.table.counts)


def test_an_analyst_cannot_make_the_others_forget_too(operators, monkeypatch):
    shutil.copytree("Davos", "old")
    operators.sites.traffic.clear()
    operators.ask()
    request = next(data for name, data, _ in operators.sites.traffic if name == "Davos")
    restore(operators.sites, "old")
    operators.sites.relay("Davos", request)
    monkeypatch.setattr("fedchi2_flwr.federation.allowance.RUNS_AT_ONCE", 100)
    for _ in range(MOST_RECALLED + 1):
        run_without_an_upload_of_davos(operators, monkeypatch)
    with pytest.raises(RefusalError, match=FORGOTTEN):
        operators.ask()


def test_an_upload_in_a_replay_of_the_forgotten_run_proves_no_check(operators, monkeypatch):
    sites = operators.sites
    shutil.copytree("Davos", "old")
    sites.traffic.clear()
    forgotten = sites.inquiry(study="study.toml")
    forgotten.run()
    hellos = {name: reply for name, _, reply in sites.traffic[: len(NAMES)]}
    restore(sites, "old")
    deliver = sites.deliver

    def with_old_hellos(messages, timeout):
        yield from deliver({"Davos": messages["Davos"]}, timeout)
        while hellos:
            name, hello = hellos.popitem()
            if name != "Davos":
                yield name, hello

    uploads = len(sites.released())
    with monkeypatch.context() as patch:
        patch.setattr(sites, "deliver", with_old_hellos)
        patch.setattr(restoring, "sites_behind", lambda _: [])
        replay = sites.inquiry(study="study.toml")
        for secret in ("_request", "_key", "_run_hash"):
            setattr(replay, secret, getattr(forgotten, secret))
        replay._transcript = Transcript(replay._analyst.roster, replay.terms, replay._run_hash)
        with pytest.raises(DropoutError):
            replay.run()
    assert len(sites.released()) > uploads
    run_without_an_upload_of_davos(operators, monkeypatch)
    with pytest.raises(RefusalError, match=FORGOTTEN):
        operators.ask()


def test_a_backup_that_is_up_to_date_and_a_run_that_failed(operators, monkeypatch):
    usual = operators.ask().exchanges
    operators.refresh("Davos")
    operators.approve("Davos")
    run_without_an_upload_of_davos(operators, monkeypatch)
    operators.refresh("Davos")
    shutil.copytree("Davos", "backup")
    restore(operators.sites, "backup")
    assert WARNING not in operators.run()["Davos"]
    assert operators.ask().exchanges == usual
    uploads = [entry for entry in operators.sites.log("Basel") if "recalled" in entry]
    assert [len(stamps) for stamps in uploads[-1]["recalled"].values()] == [1, 1, 1]


def test_a_first_release_that_was_not_made_since_the_file_did_not_fit():
    sites = Consortium([TABLES[name] for name in NAMES])
    Path("study.toml").write_text(STUDY)
    good = Path("Davos.csv").read_text()
    Path("Davos.csv").write_text("a,b\n1,2\n")
    with pytest.raises(FedChi2Error):
        sites.run(study="study.toml")
    assert len(sites.released()) == len(NAMES)
    assert Site("Davos").node().data_releases.current() is None
    Path("Davos.csv").write_text(good)
    assert sites.run(study="study.toml").n == sum(TABLES[name].sum() for name in NAMES)


def test_a_site_that_was_left_out_and_has_erased_a_release(operators):
    operators.accept("Davos")
    operators.sites.join()
    operators.write_study('participants = ["Aarau", "Basel", "Chur"]\n')
    assert "Davos" not in operators.run()
    operators.refresh("Davos")
    releases = Site("Davos").node().data_releases
    releases.path(releases.on_disk()[0]).unlink()
    operators.accept("Davos")
    operators.sites.join()
    operators.write_study()
    assert WARNING not in operators.run()["Davos"]


def test_a_repair_excuses_only_the_runs_before_it(operators):
    log = Path("Davos/fedchi2-log.jsonl")
    log.write_text(log.read_text().replace('"stamp":', '"stamp";'))
    operators.do("site repair Davos --yes")
    operators.approve("Davos")
    shutil.copytree("Davos", "old")
    assert WARNING not in operators.run()["Davos"]
    restore(operators.sites, "old")
    with pytest.raises(RefusalError, match=FORGOTTEN):
        operators.ask()


def test_a_hello_must_recall_for_exactly_the_sites_of_the_study(operators, monkeypatch):
    whole = restoring.recollection
    monkeypatch.setattr(
        restoring, "recollection", lambda *given: structs.replace(whole(*given), recalled=())
    )
    with pytest.raises(MessageError, match="other sites than the study's"):
        operators.ask()
