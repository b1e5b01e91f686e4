"""Making a site's damaged log or approvals usable again, on the worst guess at what was lost.

    the damage is in  it may hide          so the repair
    the approvals     a revocation         withdraws every approval
    the log           a spent budget       spends all that is left
    the log           a remembered answer  withdraws every approval, and warns on each later one

Either way the operator decides anew, so the policy must require an approval for every study. Each
file is replaced in one step, the approvals first. A repair that is cut short can be run again.
A policy without `total-epsilon` has no budget to spend. Once it has one, a second repair does that.
"""

import hashlib
from collections.abc import Callable, Sequence

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation import storage
from fedchi2_flwr.federation.approvals import Decisions
from fedchi2_flwr.federation.site_folder import APPROVALS, POLICY, Site
from fedchi2_flwr.journal import line_of
from fedchi2_flwr.site.node import DEFAULT_LOG
from fedchi2_flwr.site.past import LOST, Past, spending
from fedchi2_flwr.site.policy import Policy
from fedchi2_flwr.site.site_journal import SiteJournal

_LETTERS_OF_A_COPY = 8
_COST_TO_THE_BUDGET = (
    "All of the privacy budget counts as spent. To grant more, raise total-epsilon and "
    "total-delta by that much."
)


def repair(site: Site, confirm: Callable[[Sequence[str]], None]) -> bool:
    """Repair the site's files, and return whether any was damaged.

    `confirm` is told what that will cost before anything changes, and may raise.
    """
    costs = _Repair(site).costs()
    if not costs:
        return False
    confirm(costs)
    # The locks are not held while a person thinks, so the files are read again.
    repairing = _Repair(site)
    with repairing.log.lock, repairing.approvals.lock:
        repairing.read()
        repairing.carry_out()
    return True


class _Repair:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.log = SiteJournal(site.folder / DEFAULT_LOG)
        self.approvals = SiteJournal(site.folder / APPROVALS)

    def read(self) -> None:
        self._past = Past()
        self._decisions = Decisions()
        try:
            self._log_lines = self.log.salvage(self._past)
            self._approval_lines = self.approvals.salvage(self._decisions)
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from None

    def costs(self) -> list[str]:
        self.read()
        files = {self.log.path: self._log_lines, self.approvals.path: self._approval_lines}
        costs = [
            f"Damaged lines in {path}: {lines.count(None)}. What is left of it is kept as a copy."
            for path, lines in files.items()
            if None in lines
        ]
        if not costs:
            return [_COST_TO_THE_BUDGET] if self._charge() else []
        policy = self._policy()
        costs.append("Every approved study goes back to waiting, for you to approve again.")
        if None in self._approval_lines:
            costs.append(
                "A study whose own line is damaged may leave the list. Approve it from its file, "
                "or once its analyst has asked again."
            )
            costs.append(
                "A revocation may be lost. Before you ever set require-approval = false, revoke "
                "again each study that you had revoked."
            )
        if None in self._log_lines:
            costs.append(
                "An earlier answer may be lost, and the site cannot compare new studies with it. "
                "So from now on every study needs your approval, whatever the policy says."
            )
            if policy.total_epsilon is None:
                costs.append(
                    "Spent privacy budget may be lost. If you ever set total-epsilon, repair again."
                )
        if self._charge():
            costs.append(_COST_TO_THE_BUDGET)
        return costs

    def carry_out(self) -> None:
        if None in self._log_lines or None in self._approval_lines:
            self._policy()
            withdrawals = [
                line_of(event="waiting", study=approval.digest, terms=approval.encoded_terms)
                for approval in self._decisions.by_event["approved"].values()
            ]
            _rewrite(self.approvals, self._approval_lines, withdrawals)
        added = []
        if None in self._log_lines:
            added.append(line_of(run=0, event=LOST, lines=self._log_lines.count(None)))
        if charge := self._charge():
            added.append(charge)
        if added:
            _rewrite(self.log, self._log_lines, added)

    def _charge(self) -> bytes | None:
        """Return the line that spends what is left of the budget, if lost lines call for one."""
        if None not in self._log_lines and not self._past.has_uncharged_gap:
            return None
        policy = self._site.node().policy
        if policy.total_epsilon is None:
            return None
        epsilon = max(policy.total_epsilon - self._past.epsilon, 0)
        delta = max(policy.total_delta - self._past.delta, 0)
        return line_of(run=0, event="spent", **spending(epsilon, delta), for_lost=True)

    def _policy(self) -> Policy:
        policy = self._site.node().policy
        if not policy.require_approval:
            raise InputError(
                "the damage may hide a revocation or an earlier answer, so no study can run on the "
                f"policy alone. Set require-approval = true in {self._site.folder / POLICY}, and "
                "repair again"
            )
        return policy


def _rewrite(journal: SiteJournal, lines: Sequence[bytes | None], added: Sequence[bytes]) -> None:
    """Replace a journal by its sound lines and some new ones."""
    path = journal.path.resolve()
    if None in lines and path.exists():
        damaged = path.read_bytes()
        mark = hashlib.sha256(damaged).hexdigest()[:_LETTERS_OF_A_COPY]
        storage.write(path.with_name(f"{path.name}.damaged-{mark}"), damaged, private=True)
    sound = [line + b"\n" for line in lines if line is not None]
    data = b"".join([*sound, *added])
    storage.write(path, data, private=True)
    # The note comes last. After a crash before it, the file is whole or still counts as damaged.
    try:
        journal.note_length(len(data))
    except OSError as error:
        raise InputError(f"cannot write {path}.end: {error.strerror}") from None
