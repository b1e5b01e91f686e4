"""What the gate does when something changes, or fails, in the middle of a run."""

from pathlib import Path

import numpy as np
import pytest

from fedchi2_flwr import ProtocolError
from fedchi2_flwr.federation.keeping import Keeping
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.federation.status import status_of
from fedchi2_flwr.journal import Journal
from fedchi2_flwr.site.counting import RecordSource
from fedchi2_flwr.site.gate import Gate
from tests.support.federation import levels, pinning, records
from tests.support.protocols import RESULT, Federated, only_on

FILES = [records(table) for table in np.random.default_rng(0).poisson(9, (4, 3, 2))]
LEVELS = levels((3, 2))
SMALL_CELLS = "min-cell = 5\n" + pinning((3, 2))

only_in_a_federation = only_on(Federated, because="stock Flower has no approvals or site folders")


def just_before(monkeypatch, owner, method, action):
    """Do something once, when the first site is about to call the method."""
    original = getattr(owner, method)
    actions = [action]

    def interrupted(*arguments):
        while actions:
            actions.pop()()
        return original(*arguments)

    monkeypatch.setattr(owner, method, interrupted)


def test_a_budget_that_a_parallel_run_has_spent_is_not_spent_again(deploy, monkeypatch):
    sites = deploy(FILES, "total-epsilon = 1")
    log = Journal(sites.log_path(0))
    just_before(
        monkeypatch, Gate, "contribute", lambda: log.append(event="spent", epsilon=0.5, delta=0)
    )
    assert "too little of its privacy budget" in sites.outcome(epsilon=1, variables=LEVELS)
    assert 0 not in sites.uploaders()


@pytest.mark.parametrize(
    ("answered", "refusal"),
    [({"min_cell": 6, "sites": []}, "has used min_cell 6"), ({"sites": [7, 8, 9]}, "set of sites")],
)
def test_a_sum_that_a_parallel_run_has_made_unsafe_is_not_opened(
    deploy, monkeypatch, answered, refusal
):
    sites = deploy(FILES, SMALL_CELLS)
    entry = {"event": "answered", "plan": "another", "columns": ["x", "y"], "node": 99, **answered}
    just_before(monkeypatch, Gate, "remember", lambda: Journal(sites.log_path(0)).append(**entry))
    assert refusal in sites.outcome(variables=LEVELS, min_cell=5)
    assert len(sites.log(0, "answered")) == 1


def test_an_unforeseen_failure_in_counting_names_no_site_and_quotes_nothing(deploy, monkeypatch):
    def fail():
        raise OverflowError("patient 4711")

    sites = deploy(FILES)
    just_before(monkeypatch, RecordSource, "report_issues", fail)
    outcome = sites.outcome(variables=LEVELS)
    assert outcome.startswith("at some site, the data could not be read")
    assert sites.uploaders() == set(sites.numbers)
    (entry,) = sites.log(0, "refused")
    assert entry["masked"]
    assert "OverflowError at line" in entry["detail"]
    assert "4711" not in outcome + sites.log_path(0).read_text()


@only_in_a_federation
def test_a_round_is_logged_even_if_its_approval_was_just_revoked(deploy, monkeypatch):
    sites = deploy(FILES, "require-approval = true")
    approvals = sites.consortium.sites["Site0"].approvals
    just_before(
        monkeypatch, Gate, "contribute", lambda: approvals.revoke(*approvals.in_state("approved"))
    )
    assert "Site0 refused: the site has revoked" in sites.outcome(variables=LEVELS)
    assert [entry["event"] for entry in sites.log(0)] == ["received", "asked", "asked", "refused"]


@only_in_a_federation
def test_a_tightened_policy_stops_a_keeper(deploy, monkeypatch):
    sites = deploy(FILES, SMALL_CELLS)
    policy = sites.policy_path(2)

    def tighten():
        policy.write_text(policy.read_text().replace("min-cell = 5", "min-cell = 11"))

    just_before(monkeypatch, Keeping, "take", tighten)
    outcome = sites.outcome(variables=LEVELS, min_cell=5)
    assert outcome.startswith("Site2 refused: the site's policy withholds counts below 11")


@only_in_a_federation
def test_invalid_settings_cost_no_budget(deploy):
    sites = deploy(FILES, "total-epsilon = 1")
    settings = Path(sites.folder, "Site0", "site.toml")
    valid = settings.read_text()
    settings.write_text(valid + "header-row = 'first'\n")
    assert "settings are invalid" in sites.outcome(epsilon=1, variables=LEVELS)
    assert sites.log(0, "spent") == []


@only_in_a_federation
def test_a_run_ends_when_a_site_joins_a_new_federation_file(deploy, monkeypatch):
    sites = deploy(FILES)
    coordinator = sites.consortium.coordinator

    def join():
        coordinator.add([MemberKeys.fresh("analyst").card("Eve")], replace=False)
        sites.consortium.sites["Site1"].join(coordinator.roster())

    assert sites.outcome(variables=LEVELS) == RESULT
    just_before(monkeypatch, Gate, "contribute", join)
    assert "Site1 refused: the site has no such study" in sites.outcome(variables=LEVELS)


def test_aliases_whose_order_would_decide_are_refused(deploy):
    x = {"levels": ["r0", "r1"], "aliases": {"r2": "r0", "R2": "r1"}}
    sites = deploy(FILES)
    with pytest.raises(ValueError, match="aliases 'r2' and 'R2' are the same value"):
        sites.run(variables=LEVELS | {"x": x})
    assert sites.outcome(variables=LEVELS | {"x": x | {"verbatim": True}}) == RESULT


@only_in_a_federation
def test_a_site_refuses_such_aliases_from_an_altered_analyst(deploy):
    sites = deploy(FILES)
    analyst = sites.consortium.analyst()
    terms = analyst.terms(sites.consortium.study(variables=LEVELS))
    terms.plan.question.variables[0].aliases.update({"a": "r0", "A": "r1"})
    (status, *_) = status_of(analyst, sites.consortium, terms)
    assert "are the same value" in status.reason


@only_in_a_federation
def test_a_site_that_has_finished_is_not_told_to_close(deploy, monkeypatch):
    sites = deploy(FILES, "methods = ['table']")
    just_before(monkeypatch, Gate, "contribute", lambda: sites.policy_path(1).unlink())
    assert "Site1 refused" in sites.outcome(variables=LEVELS, method="table")
    assert [sites.log(site)[-1]["event"] for site in (0, 2, 3)] == ["released"] * 3


def test_the_operator_is_told_what_to_do_about_a_shortened_log(deploy, caplog):
    sites = deploy(FILES)
    sites.run(variables=LEVELS)
    first_entry, *_ = sites.log_path(0).read_bytes().splitlines(keepends=True)
    sites.log_path(0).write_bytes(first_entry)
    with pytest.raises(ProtocolError, match=r"the site cannot (use|write) its log"):
        sites.run(variables=LEVELS)
    if not isinstance(sites, Federated):
        assert "on purpose, delete" in caplog.text
    Path(f"{sites.log_path(0)}.end").unlink()
    sites.run(variables=LEVELS)
