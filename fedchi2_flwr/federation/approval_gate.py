"""The gate of a site in a federation, where a study must pass the operator as well as the policy.

The policy says what the site could ever answer. An approval says that one study, exactly as it
stands, may run. The two combine like this:

    the policy allows the study   it is approved   outcome
    not even with an approval     either           refused, for the policy's reason
    with an approval              yes              runs
    with an approval              no               refused, and put on the waiting list
    on its own say                either           runs
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from msgspec import structs
from typing_extensions import override

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.federation import exposure, first_release
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.releases.data_checks import AllowedChecks
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.rounds import Round
from fedchi2_flwr.site import advice, first_use, judging
from fedchi2_flwr.site.gate import Gate
from fedchi2_flwr.site.history import History
from fedchi2_flwr.site.logged_answer import Answer
from fedchi2_flwr.site.memberships import ExposureError, SumOfSites
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.policy import Policy, refusal
from fedchi2_flwr.study.question import Question

_NOT_APPROVED = {
    None: "the site has not approved study {id}",
    "waiting": "study {id} waits for the site's approval",
    "expired": "the site's approval of study {id} has expired",
    "ended": "the site's approval of study {id} ended when a member was removed",
    "outdated": "the site has a new data release, and must approve study {id} again",
    "revoked": "the site has revoked or declined study {id}",
}
_FILE_CHANGED = (
    "the site's file may have changed since study {id} was approved, so its operator must approve "
    "it again"
)
_NOW_EXPOSED = (
    "study {id} could now show the site's own counts, which its operator was not told when "
    "approving it, and so must approve it again"
)
_FOLDER_REPLACED = (
    "the site's folder has replaced another, or it has a new data release, so it must approve "
    "study {id} again"
)
_LIST_IS_FULL = (
    "the site has not approved study {id}, and has no room for more of this analyst's studies on "
    "its waiting list. Send its operator the study file, or ask again once they have decided others"
)
_ONLY_IF_ACCEPTED = (
    "Each site that is in only one of the two must accept that, with `fedchi2 site accept`"
)
_ACCEPT_FOR_THE_REMOVED = (
    "A site that was removed has not accepted that. This site's operator can do so in its place, "
    "with `fedchi2 site accept --for`"
)


class ApprovalGate(Gate):
    """A `Gate` that also asks for the operator's approval, each time that it judges.

    With `may_wait`, a new study that the operator could approve goes on the waiting list.
    `data_releases` has the one that each site has announced for the run, by the site's id.
    `new_twins` are columns that count as the study's own, though no approval records that yet.
    """

    def __init__(
        self,
        site: Site,
        terms: StudyTerms,
        run_id: int = 0,
        may_wait: bool = False,
        data_releases: Mapping[int, str] | None = None,
        new_twins: Collection[str] = (),
    ) -> None:
        super().__init__(site.node(run_id), terms.offer, site.id, terms.site_ids)
        self._site = site
        self._terms = terms
        self._may_wait = may_wait
        self._new_twins = new_twins
        self._data_releases = data_releases or {}
        # The other checks for small counts that the operator has accepted, or None for any.
        self._other_checks: frozenset[str] | None = None

    @override
    def judge(self, current: Round | None = None) -> None:
        """Refuse unless the study may run. `node` then has the policy under which it may."""
        self._judge_with_approval(current)
        if current:
            # Invalid settings are no secret, and must not cost any budget.
            self._site.data()

    @override
    def allowed_checks(self, question: Question) -> AllowedChecks:
        """Withhold a check that the operator was not told of when approving the study."""
        allowed = super().allowed_checks(question)
        approval = self._site.approvals.entry(self._terms)
        if self.node.policy.approved and not (approval and approval.covers_scale_check):
            return allowed._replace(scale=False)
        return allowed

    @property
    @override
    def tells_sparseness(self) -> bool:
        """Withhold that score too, if the operator approved the study without being told of it."""
        if not self.node.policy.approved:
            return True
        approval = self._site.approvals.entry(self._terms)
        return bool(approval and approval.covers_sparseness)

    @property
    @override
    def operator_saw_relations(self) -> bool:
        """An approval from before the screen named related columns does not count."""
        approval = self._site.approvals.entry(self._terms)
        return bool(self.node.policy.approved and approval and approval.covers_related_columns)

    @override
    def history(self, plan: Plan) -> History:
        """Return the site's earlier answers, with what has been accepted about them."""
        history = super().history(plan)
        history.count_sums_on(
            {*self._new_twins, *self._site.approvals.twins_of(self._terms.columns)}
        )
        history.accept_newcomers(map(site_id, self._terms.newcomers))
        if self.node.policy.approved:
            history.accept_other_checks(self._other_checks)
        return history

    @property
    @override
    def tells_rounded_means(self) -> bool:
        """Object to that as well, if the operator approved the study without being told of it."""
        if not self.node.policy.approved:
            return True
        approval = self._site.approvals.entry(self._terms)
        return bool(approval and approval.covers_rounded_means)

    @override
    def before_first_release(self, node: Node) -> None:
        """End the approvals that were given for another file than the one about to be frozen."""
        stale = first_release.approvals_for_another_file(self._site, node)
        is_own_stale = any(entry.digest == self._terms.digest for entry in stale)
        if is_own_stale and self.node.policy.approved:
            # The file was written after this round had been judged.
            raise SiteError(_FILE_CHANGED.format(id=self._terms.id))
        for entry in stale:
            self._site.approvals.outdate(entry.terms)

    @override
    def _answer(self, plan: Plan, sites: Sequence[int]) -> Answer:
        releases = tuple(sorted(self._data_releases.items()))
        return structs.replace(super()._answer(plan, sites), data_releases=releases)

    @property
    def exposed_release(self) -> str | None:
        """The site's data release, as approvals name it, if others may have answered without it."""
        site = self._site
        # An exact answer, subtracted from this one, leaves all of its noise. So capped noise still
        # protects each record, and this approval must not count as accepting an exact difference.
        if judging.is_within_budget(self.node.policy, self._terms.plan):
            return None
        # A folder that was set up anew finds its earlier acceptance only in the federation file.
        is_listed = any(acceptance.site == site.name for acceptance in site.roster().acceptances)
        has_accepted = is_listed or site.id in self.node.past().acceptances
        if has_accepted or site.name in self._terms.newcomers:
            return exposure.refreshed_release(self.node)
        return None

    def judge_as_if(self, approved: bool, current: Round | None = None) -> None:
        """Refuse what the policy would refuse, with or without an approval."""
        self.node = self._site.node(self.node.run_id, approved)
        policy = self.node.policy
        if self._site.name not in self._terms.sites:
            raise SiteError("the study does not include this site")
        if not policy.safeguards.are_complete:
            raise refusal("must have format = 2 in a federation")
        try:
            super().judge(current)
        except ExposureError:
            raise ExposureError(self.repeat_gap, self._advice_on_exposure()) from None

    def _advice_on_exposure(self) -> str:
        memberships = self.history(self._terms.plan).memberships(self._terms.site_ids)
        members = set(map(site_id, self._site.roster().sites))
        if memberships.exposed_unwillingly & members:
            return _ONLY_IF_ACCEPTED
        return _ACCEPT_FOR_THE_REMOVED

    def _judge_with_approval(self, current: Round | None) -> None:
        approvals = self._site.approvals
        approval = approvals.entry(self._terms)
        state = approval.state if approval else None
        if approval and state == "approved":
            self._other_checks = approval.other_checks
        if state != "approved" and self._needs_no_approval():
            # What the policy alone refuses may still be within what the operator can approve.
            with suppress(SiteError):
                self.judge_as_if(approved=False, current=current)
                return
        self.judge_as_if(approved=True, current=current)
        if approval and state == "approved":
            if first_release.is_for_another_file(self._site, self.node, approval):
                raise SiteError(_FILE_CHANGED.format(id=self._terms.id))
            # A newcomer's screen is silent under capped noise, and the cap may have gone since.
            if approval.exposed_release is None and self._has_yet_to_accept_exposure():
                raise SiteError(_NOW_EXPOSED.format(id=self._terms.id))
            return
        if self._may_wait and state is None:
            if not approvals.note(self._terms):
                raise SiteError(_LIST_IS_FULL.format(id=self._terms.id))
            state = "waiting"
        if state == "outdated" and self.node.past().data.is_rebuilt:
            raise SiteError(_FOLDER_REPLACED.format(id=self._terms.id))
        raise SiteError(_NOT_APPROVED[state].format(id=self._terms.id))

    def _has_yet_to_accept_exposure(self) -> bool:
        """Whether the records of the present data release could show without the operator's say."""
        release = self.exposed_release
        if release is None or self._site.approvals.has_accepted_exposure_of(release):
            return False
        signed = self.node.past().acceptances.get(self._site.id)
        return not (signed and signed.covers(exposure.release_in_use(self.node)))

    def _awaits_a_study_of_other_sites(self, node: Node) -> bool:
        """Whether one is approved and has yet to run, and the two sums would be compared."""
        if not judging.repeat_gap(node.policy, self._terms.offer):
            return False
        past = node.past()

        def has_run(other: StudyTerms) -> bool:
            # Its sites may have answered only another study, or other sites this one.
            sites = SumOfSites(self._site.id, frozenset(other.site_ids))
            on_columns = map(past.by_column.get, other.columns)
            return all(known and sites in known.sums for known in on_columns)

        return any(
            other.sites != self._terms.sites
            and judging.repeat_gap(node.policy, other.offer)
            and not has_run(other)
            for other in self._site.approvals.in_state("approved")
        )

    def _needs_no_approval(self) -> bool:
        """Whether the policy lets this study run on its say alone."""
        terms = self._terms
        node = self._site.node()
        policy = node.policy
        # A formula that is not pinned is the analyst's own, even if all its columns are.
        if policy.require_approval or advice.unpinned(policy, terms.plan.question.names):
            return False
        # After a repair or a restore the log may lack an answer, which only a person can weigh.
        if node.past().has_gap or node.past().data.is_rebuilt:
            return False
        # The other sites take this site's signature on the run as its operator's acceptance.
        if self._has_yet_to_accept_exposure():
            return False
        # A revoked study must not come back with some harmless setting changed.
        if self._site.approvals.has_revoked_a_part_of(terms):
            return False
        # The operator compared an approved study with the answers so far, and not with this one.
        answered = node.past().plans
        if terms.plan.digest not in answered and any(
            other.plan.digest not in answered
            and (_has_curves(terms.plan) or _is_the_analysts_own(policy, other))
            for other in self._site.approved_on_a_column_of(terms)
        ):
            return False
        # Nor was an approved study of other sites searched for twins of this one's columns.
        if terms.plan.digest not in answered and self._awaits_a_study_of_other_sites(node):
            return False
        # Fewer sites or another min_cell would bind later studies, so they need a person's say.
        has_usual_min_cell = not policy.checks_cells or terms.plan.min_cell in (0, policy.min_cell)
        return has_usual_min_cell and len(terms.sites) == len(self._site.roster().sites)


def _is_the_analysts_own(policy: Policy, terms: StudyTerms) -> bool:
    """Say whether a study under min_cell chooses or cuts its records without a pin."""
    question = terms.plan.question
    if not (policy.checks_cells and terms.plan.min_cell):
        return False
    subgroup = first_use.unpinned(policy, first_use.selectors(question))
    return bool(subgroup or advice.unpinned(policy, question.names)) or _has_curves(terms.plan)


def _has_curves(plan: Plan) -> bool:
    """Say whether a plan under min_cell has curves, whose times are edges that nothing pins."""
    uses = (use for release in plan.releases for use in release.uses())
    return bool(plan.min_cell) and any(use.kind == "curves" for use in uses)
