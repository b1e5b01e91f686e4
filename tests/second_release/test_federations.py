"""A federation that was set up, approved and used under the release goes on where it stopped."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from fedchi2_flwr import Federation, ProtocolError
from tests.release_0_1.workspace import fedchi2, output_of
from tests.second_release import federations, logs
from tests.second_release.comparison import (
    corrected,
    differences,
    within_keepers_noise,
    within_rounding,
    within_sites_noise,
    without_note_on_scale,
)
from tests.second_release.federations import (
    ANSWERED,
    ASKS_AGAIN,
    LASTING_NOISE,
    NOT_APPROVED,
    REDRAWN_NOISE,
    RULED_OUT,
    log_of,
    numbers,
    site_folders,
    states,
    study_file,
)
from tests.second_release.workspace import RECORDED, recorded
from tests.support.stored_federation import sites_in_process


@pytest.fixture
def reopen():
    """Return a function that copies a stored federation, and has its sites answer."""
    with ExitStack() as stack:

        def reopened(federation):
            federations.restore(federation)
            stack.enter_context(sites_in_process(site_folders(federation)))
            return site_folders(federation)

        yield reopened


def every(studies):
    return [(federation, name) for federation in studies for name in studies[federation]]


def as_stored(path):
    return RECORDED / "federations" / path


def new_entries(folder):
    return log_of(folder)[len(log_of(as_stored(folder))) :]


def run(federation, name):
    with Federation(f"{federation}/hub") as connection:
        return connection.run(study_file(federation, name))


def assert_gives_the_recorded_numbers(federation, name):
    old = recorded(federation)[name]["result"]
    new = without_note_on_scale(numbers(federation, name))
    close = within_rounding if name in LASTING_NOISE else within_keepers_noise
    if name in REDRAWN_NOISE:
        close = within_sites_noise
    assert differences(old, new, close, federations.random_fields(name)) == []


def test_a_study_that_now_opens_more_needs_a_new_approval(reopen):
    reopen(ASKS_AGAIN[0])
    with pytest.raises(ProtocolError, match="waits for the site's approval"):
        run(*ASKS_AGAIN)


@pytest.mark.parametrize(
    ("federation", "name"), [study for study in every(ANSWERED) if study != ASKS_AGAIN]
)
def test_an_approved_study_runs_as_it_did(federation, name, reopen):
    folders, old = reopen(federation), recorded(federation)[name]
    assert_gives_the_recorded_numbers(federation, name)
    assert logs.absent(old["log"], new_entries(folders[0])) == []
    for folder in folders:
        entries = new_entries(folder)
        assert logs.plan_hashes(entries) == logs.plan_hashes(old["log"])
        (study,) = {entry["study"] for entry in entries if "study" in entry}
        assert study.startswith(old["id"])
        approvals, log = folder / "approvals.jsonl", folder / "fedchi2-log.jsonl"
        assert approvals.read_bytes() == as_stored(approvals).read_bytes()
        assert log.read_bytes().startswith(as_stored(log).read_bytes())


def test_a_site_makes_its_first_data_release_by_itself(reopen):
    folders = reopen("default")
    assert set(run("default", "statistic").data_releases) == {"north", "south", "east", "west"}
    os.truncate(folders[0] / "../../data/north.csv", 0)
    assert_gives_the_recorded_numbers("default", "statistic")


def test_an_approval_whose_screen_did_not_name_the_check_of_scale_withholds_it(reopen):
    reopen("default")
    notices = numbers("default", "table1")["notices"]
    assert "scale-unchecked" in [notice["code"] for notice in notices]


def test_the_lasting_noise_comes_from_the_keys_beside_the_logs(reopen):
    for folder in reopen("open"):
        (folder / "fedchi2-log.jsonl.key").unlink()
    old = recorded("open")["by-site"]["result"]
    assert differences(old, numbers("open", "by-site"), within_rounding)


@pytest.mark.parametrize("federation", ANSWERED)
def test_a_site_lists_its_studies_by_their_ids_and_states(federation, reopen):
    approved = {*ANSWERED[federation], *RULED_OUT[federation]}
    expected = {
        study["id"]: "approved" if name in approved else name
        for name, study in recorded(federation).items()
    }
    assert states(reopen(federation)[0]) == expected


@pytest.mark.parametrize("state", NOT_APPROVED)
def test_a_study_without_approval_stays_so(state, reopen):
    folders, study = reopen("default"), recorded("default")[state]["id"]
    with pytest.raises(ProtocolError, match=study):
        run("default", state)
    for folder in folders:
        assert states(folder)[study] == state
        assert "released" not in [entry["event"] for entry in new_entries(folder)]


def test_a_refusal_is_logged_as_it_was(reopen):
    folder = reopen("default")[0]
    # The last thing in the stored log is the request for the study that waits.
    old = logs.distinct(log_of(folder)[-3:])
    assert [entry["event"] for entry in old] == ["received", "asked", "refused"]
    assert fedchi2(federations.run_line("default", "waiting")).returncode == 1
    assert logs.absent(old, new_entries(folder)) == []


def test_a_waiting_study_can_be_approved_by_its_id(reopen):
    for folder in reopen("default"):
        output_of(f"site approve {folder} {recorded('default')['waiting']['id']} --yes")
    assert run("default", "waiting").n == 600


@pytest.mark.parametrize(("federation", "name"), every(ANSWERED))
def test_the_stored_terms_of_a_study_keep_its_id(federation, name, reopen):
    """Revoking by id reads the terms from the approvals, and hashes them anew."""
    folder, study = reopen(federation)[0], recorded(federation)[name]["id"]
    before = states(folder)
    output_of(f"site revoke {folder} {study}")
    assert states(folder) == before | {study: "revoked"}


@pytest.mark.parametrize(("federation", "name"), every(RULED_OUT))
def test_earlier_sums_and_spending_still_rule_a_study_out(federation, name, reopen):
    folders, (_, words) = reopen(federation), RULED_OUT[federation][name]
    with pytest.raises(ProtocolError) as refusal:
        run(federation, name)
    assert corrected(words) in corrected(str(refusal.value))
    # Nothing but the logs stood in its way.
    for folder in folders:
        (folder / "fedchi2-log.jsonl").unlink()
    run(federation, name)


def test_new_spending_adds_to_the_old(reopen):
    reopen("open")
    assert run("open", "epsilon").epsilon == 2
    with pytest.raises(ProtocolError, match="privacy budget"):
        run("open", "epsilon")


def test_status_says_who_would_accept(reopen):
    reopen("default")
    for name, accepts in [("statistic", True), ("revoked", False)]:
        line = f"federation status default/hub --study {study_file('default', name)} --json"
        expected = [
            {"name": site, "online": True, "accepts": accepts}
            for site in federations.SITES["default"]
        ]
        assert differences(expected, json.loads(output_of(line))) == []


def test_the_stored_cards_make_a_new_federation_in_which_approvals_hold(reopen):
    cards = " ".join(f"{folder}/card.toml" for folder in reopen("default"))
    Path("default/hub").rename("old-hub")
    output_of(f"federation init default/hub {cards} --address 127.0.0.1:9")
    federations.join("default")
    assert_gives_the_recorded_numbers("default", "statistic")


@pytest.mark.slow
@pytest.mark.flower
def test_real_servers_answer_from_the_stored_folders():
    federations.restore("open")
    # The stored port may be taken, and the stored certificate lasts only a year.
    output_of(f"federation renew open/hub --address {federations.free_address()}")
    federations.join("open")
    with federations.serving("open"):
        assert_gives_the_recorded_numbers("open", "discovery")
        assert_gives_the_recorded_numbers("open", "by-site-odds")
    folder = site_folders("open")[0]
    started = logs.distinct(log_of(as_stored(folder))[:1])
    assert logs.absent(started, new_entries(folder)) == []
