"""Sites join and leave under the policy that `site init` writes, and nobody edits it."""

from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from fedchi2_flwr import ProtocolError
from fedchi2_flwr.federation import exposure, storage
from fedchi2_flwr.federation.asking import Analyst
from tests.support.consortium import NAMES
from tests.support.federation import pinning, records
from tests.support.operators import REFUSED, STUDY, Operators

TOLD = "the difference can show this site's own counts"
WITHOUT_DAVOS = f"participants = {list(NAMES[:3])}\n"
NO_APPROVALS = 'format = 2\nmin-cell = 5\nmethods = ["table"]\ncolumns = ["x", "y"]\n'


@pytest.fixture
def operators(cli, capsys):
    return Operators(cli, capsys)


def test_a_fifth_site_joins_and_the_study_runs_on_five(operators):
    operators.add("Zug")
    screens = operators.run()
    assert len(screens) == 5
    assert [name for name, screen in screens.items() if TOLD in screen] == ["Zug"]
    assert "can show the own counts of Zug." in screens["Basel"]
    assert len({Path(name, "policy.toml").read_text() for name in screens}) == 1

    # From now on it is protected like any other site.
    operators.write_study(f"participants = {list(NAMES)}\n")
    refusal = operators.refusal()
    assert "must accept that" in refusal
    assert "Not yet accepted for: Zug." in refusal


def write_noisy_study(epsilon):
    table_1 = 'analysis = "table1"\ny = "y"\ncolumns = ["x"]\n'
    Path("study.toml").write_text(f"{table_1}epsilon = {epsilon}\n{pinning((2, 2))}")


@pytest.mark.slow
def test_a_newcomer_accepts_nothing_by_answering_within_its_budget(operators):
    operators.add("Zug")
    operators.tables["Zug"] = np.array([[900, 300], [600, 100]])
    Path("Zug.csv").write_text(records(operators.tables["Zug"]))
    noise = "methods = ['table', 'private']\ntotal-epsilon = 3\n"
    policy = NO_APPROVALS.replace('methods = ["table"]\n', noise)
    for name in (*NAMES, "Zug"):
        Path(name, "policy.toml").write_text(policy + pinning((2, 2)))
    write_noisy_study(0.5)
    screen = operators.approve("Zug")
    assert TOLD not in screen
    assert "Answers with and without a site show its rough counts" in screen

    # The four have answered exactly. What remains is Zug's table, with all the noise.
    (row,) = operators.ask().rows
    remainder = np.array(row.counts) - sum(operators.tables[name] for name in NAMES)
    assert 0 < np.abs(remainder - operators.tables["Zug"]).max() < 100

    operators.write_study()
    for name in NAMES:
        operators.approve(name)
    with pytest.raises(ProtocolError, match=r"Zug refused: .*waits for the site's approval"):
        operators.ask()
    assert TOLD in operators.approve("Zug")


@pytest.mark.slow
def test_a_newcomer_must_accept_noise_that_is_uncapped_or_too_weak(operators):
    operators.add("Zug")
    policy = 'format = 2\nmethods = ["table", "private"]\ncolumns = ["x", "y"]\n'
    for name in NAMES:
        Path(name, "policy.toml").write_text(policy + pinning((2, 2)))
    write_noisy_study(2)
    for rules in ("", "total-epsilon = 3\nmax-epsilon = 1\n"):
        Path("Zug/policy.toml").write_text(policy + rules + pinning((2, 2)))
        with pytest.raises(ProtocolError, match=r"Zug refused: .*waits for the site's approval"):
            operators.ask()
    assert TOLD in operators.approve("Zug")


@pytest.mark.slow
def test_an_approval_under_capped_noise_accepts_nothing_once_the_cap_is_gone(operators):
    operators.add("Zug")
    policy = 'format = 2\nmethods = ["table", "private"]\ncolumns = ["x", "y"]\n'
    for name in (*NAMES, "Zug"):
        Path(name, "policy.toml").write_text(f"{policy}total-epsilon = 3\n{pinning((2, 2))}")
    write_noisy_study(0.5)
    assert TOLD not in operators.approve("Zug")
    assert operators.ask().rows

    Path("Zug/policy.toml").write_text(policy + pinning((2, 2)))
    with pytest.raises(ProtocolError, match=r"Zug refused: .*must approve it again"):
        operators.ask()
    assert TOLD in operators.approve("Zug")
    assert operators.ask().rows


@pytest.mark.slow
def test_several_sites_join_at_once(operators):
    operators.add("Zug")
    operators.add("Uri")
    screens = operators.run()
    assert {name for name, screen in screens.items() if TOLD in screen} == {"Zug", "Uri"}


@pytest.mark.slow
def test_a_newcomer_is_told_that_it_accepts_for_other_columns_too(operators):
    operators.add("Zug")
    Path("Zug/policy.toml").write_text(NO_APPROVALS + pinning((2, 2)))
    fit = 'analysis = "fit"\nx = "x"\nmethod = "table"\nmin-cell = 5\n'
    Path("study.toml").write_text(fit + '[variables]\nx = ["r0", "r1"]\n')
    screen = operators.approve("Zug")
    operators.write_study()
    for name in NAMES:
        operators.approve(name)
    remainder = operators.ask().table.counts - sum(operators.tables[name] for name in NAMES)
    assert np.array_equal(remainder, operators.tables["Zug"])
    assert "you accept that for all columns" in screen


@pytest.mark.slow
def test_a_newcomer_that_needs_no_approvals_is_still_asked_once(operators):
    operators.add("Zug")
    Path("Zug/policy.toml").write_text(NO_APPROVALS + pinning((2, 2)))
    for name in NAMES:
        operators.approve(name)
    with pytest.raises(ProtocolError, match=r"^Zug refused: study \w+ waits"):
        operators.ask()
    operators.run()
    operators.write_study("checks = false\n")
    for name in NAMES:
        operators.approve(name)
    assert operators.ask().n


def test_a_coordinator_cannot_spare_the_newcomer_the_warning(operators):
    operators.add("Zug")
    operators.tamper(newcomers=())
    assert TOLD not in operators.approve("Zug")
    assert REFUSED in operators.refusal()


@pytest.mark.slow
def test_nor_can_an_analyst(operators, monkeypatch):
    operators.add("Zug")
    honest = Analyst.terms
    monkeypatch.setattr(
        Analyst, "terms", lambda *given: structs.replace(honest(*given), newcomers=())
    )
    with pytest.raises(ProtocolError, match="newcomers are not those"):
        operators.sites.run(study="study.toml")


def test_a_site_leaves_and_the_study_runs_on_three(operators):
    operators.accept("Davos")
    assert "has not accepted" not in operators.remove("Davos")
    assert "can show the own counts of Davos." in operators.run()["Basel"]


@pytest.mark.slow
def test_a_removed_site_that_did_not_accept_needs_every_operator_in_its_place(operators, cli):
    assert "decides for itself" in cli("site", "accept", "Chur", "--for", "Davos", "--yes").stderr
    assert "Davos has not accepted" in operators.remove("Davos")
    assert "never been" in cli("site", "accept", "Chur", "--for", "Davo", "--yes").stderr
    for name in NAMES[:3]:
        assert "site accept --for" in operators.refusal(name)
        operators.do(f"site accept {name} --for Davos --yes")
    operators.run()


@pytest.mark.slow
def test_a_forged_acceptance_counts_for_nothing(operators, cli):
    hub = operators.sites.analyst()
    forged = exposure.signed_acceptance("Davos", hub.keys)
    storage.write_stored(Path("forged.toml"), forged)
    assert "did not sign" in cli("federation", "record", "hub", "forged.toml").stderr
    operators.tamper(acceptances=(forged,))
    operators.remove("Davos")
    assert REFUSED in operators.refusal()


@pytest.mark.slow
def test_an_acceptance_covers_no_later_sum_even_if_it_is_brought_again(operators):
    operators.accept("Davos")
    operators.sites.join()
    operators.write_study(f"participants = {list(NAMES[:3])}\n")
    operators.run()
    operators.write_study()
    acceptances = operators.sites.coordinator.roster().acceptances
    operators.tamper(acceptances=())
    operators.tamper(acceptances=acceptances)
    assert "must accept that" in operators.refusal()

    operators.accept("Davos")
    operators.sites.join()
    operators.run()


@pytest.mark.slow
def test_a_founder_that_is_called_a_newcomer_is_not_excused(operators):
    operators.tamper(newcomers=("Davos",))
    operators.write_study(f"participants = {list(NAMES[:3])}\n")
    assert REFUSED in operators.refusal()


@pytest.mark.slow
def test_the_sites_that_stayed_hear_that_a_join_and_a_leave_expose_them(operators):
    operators.add("Zug")
    assert " alone" not in operators.run()["Basel"].partition("What this site found")[2][:200]
    operators.accept("Aarau")
    operators.remove("Aarau")
    assert "the counts of Basel, Chur, and Davos alone" in operators.run()["Basel"]


@pytest.mark.parametrize(
    "is_held_back",
    [False, pytest.param(True, marks=pytest.mark.slow)],
    ids=["at once", "held back"],
)
def test_an_acceptance_does_not_cover_a_later_data_release(operators, is_held_back):
    """The rerun on four, less the study on three, would be the new table of Davos."""
    operators.accept("Davos")
    if is_held_back:
        acceptances = operators.sites.coordinator.roster().acceptances
        operators.tamper(acceptances=())
    operators.sites.join()
    operators.refresh("Davos")
    operators.run()
    if is_held_back:
        operators.tamper(acceptances=acceptances)
    operators.write_study(WITHOUT_DAVOS)
    assert "must accept that" in operators.refusal()

    operators.accept("Davos")
    operators.sites.join()
    operators.run()


@pytest.mark.slow
def test_a_site_that_came_back_is_asked_again_for_each_data_release(operators):
    Path("Davos/policy.toml").write_text(NO_APPROVALS + pinning((2, 2)))
    for first_lines in (WITHOUT_DAVOS, ""):
        operators.accept("Davos")
        operators.sites.join()
        operators.write_study(first_lines)
        operators.run()
    operators.refresh("Davos")
    # The site's own log knows of the acceptance, even if the federation file has dropped it.
    operators.tamper(acceptances=())
    operators.write_study("checks = false\n")
    for name in NAMES[:3]:
        operators.approve(name)
    with pytest.raises(ProtocolError, match=r"^Davos refused: study \w+ waits"):
        operators.ask()
    assert [name for name, screen in operators.run().items() if TOLD in screen] == ["Davos"]


@pytest.mark.slow
def test_a_newcomers_expired_approval_does_not_speak_for_a_later_data_release(operators):
    operators.add("Zug")
    Path("Zug/policy.toml").write_text(NO_APPROVALS + pinning((2, 2)))
    for name in NAMES:
        operators.approve(name)
    operators.do("site approve Zug study.toml --yes --days 1e-9")
    assert operators.ask().n
    operators.refresh("Zug")
    with pytest.raises(ProtocolError, match=r"^Zug refused"):
        operators.ask()
    assert TOLD in operators.run()["Zug"]


@pytest.mark.slow
def test_after_a_join_and_a_leave_the_sites_refresh_and_rerun_with_ordinary_approvals(operators):
    operators.add("Zug")
    operators.run()
    for name in ("Zug", "Basel"):
        operators.refresh(name)
        assert TOLD in operators.run()["Zug"]
    operators.accept("Davos")
    operators.remove("Davos")
    operators.refresh("Zug")
    operators.run()


def test_a_site_uploads_only_from_the_data_release_that_it_announced(operators):
    Path("Davos/policy.toml").write_text(NO_APPROVALS + pinning((2, 2)))
    inquiry = operators.sites.inquiry(study="study.toml")
    inquiry._invite()
    operators.refresh("Davos")
    operators.approve("Davos")
    with pytest.raises(ProtocolError, match=r"^Davos refused: .* new data release during"):
        inquiry.run()


def test_another_min_cell_runs_once_the_operators_have_been_warned(operators):
    Path("study.toml").write_text(STUDY.replace("min-cell = 5", "min-cell = 7"))
    # As if it had been approved before the first study ran.
    with pytest.raises(ProtocolError, match=r"has used min_cell 5 .* approving the study again"):
        operators.sites.run(study="study.toml")
    assert "used min_cell 5, and so hid other counts" in operators.run()["Basel"]
    operators.write_study()
    assert operators.ask().n
