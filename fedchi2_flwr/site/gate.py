"""The gate: all that a site does before any of its values leave, under either protocol.

Theory of operation
-------------------
A protocol has no other way to a site's values than `Gate.contribute`, which takes these steps:

1. *Log* what the round asks.
2. *Judge* the plan against the policy, and against what the site has answered before. This was
   done at setup too, but the policy may have changed, and the levels are known now.
3. *Spend* the round's privacy budget. It stays spent however the run ends.
4. *Remember* the sum and its sites, so that later studies can be compared with it. Where clients
   can drop out, the sites are not known yet, and the protocol calls `remember` before it unmasks.
5. *Count* the records, with the site's lasting secret if the round blurs its values. If the policy
   freezes them, they are those of its data release, and the log notes which columns have answered.
6. *Mask a fault.* If the records do not fit the request, send noise and a flag in their place.
7. *Withhold* the checks on the data that the policy does not allow.

No record is read before step 5, and a site does not refuse by name for what it finds in them. A
refusal tells the analyst who refused, so one that depended on the records would tell of them: "no
value exceeds 140" could be asked again with 139, 138 and so on. A flag in the masked sum shows only
that some site's records did not fit. The one exception is a policy in format 1, which promises
that a study with `allow_refusals` can go on without a site whose file is unfit.
"""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from fedchi2_flwr.errors import Fault, RecordsError, SiteError
from fedchi2_flwr.notices import worded
from fedchi2_flwr.releases import data_checks
from fedchi2_flwr.releases.catalog import SealedSketch
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.protections.noisy.budget import Budget
from fedchi2_flwr.releases.release import Kind, Release
from fedchi2_flwr.releases.rounds import Offer, Round
from fedchi2_flwr.secagg.sum_client import check_size
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.site import judging
from fedchi2_flwr.site.advice import unbound_columns
from fedchi2_flwr.site.data_log import RENEWED
from fedchi2_flwr.site.history import History
from fedchi2_flwr.site.logged_answer import EVENT, Answer
from fedchi2_flwr.site.memberships import ExposureError
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.past import OTHER_SITES, VETOES, CastVetoes, spending
from fedchi2_flwr.study.data_issues import DataReport
from fedchi2_flwr.study.question import Question, Source
from fedchi2_flwr.wire.messages import Conditions

if TYPE_CHECKING:
    from fedchi2_flwr.releases.protections.suppressed.site_veto import Vetoes
    from fedchi2_flwr.site.round_data import RoundData

# An analyst can steer these by a bound, a range, a mark or a condition's value, and so would learn
# a value of a named site.
_ALWAYS_MASKED = (
    Fault.BOUND,
    Fault.STALE,
    Fault.MISSING_CODE,
    Fault.TOTALS,
    Fault.UNEQUAL_TOTALS,
    Fault.OUT_OF_RANGE,
    Fault.NOT_A_DATE,
    Fault.TWO_SPELLINGS,
    Fault.NOT_COUNTS,
)


@dataclass(frozen=True)
class Permit:
    """Leave to count one round, which only the gate gives.

    Attributes
    ----------
    round
        What the policy has allowed.
    own_columns
        The names by which the site finds its header, or None if it has no secrets.
    data
        Where the records must come from, if the site freezes them.
    """

    round: Round
    own_columns: tuple[str, ...] | None
    _secret: bytes | None = field(repr=False)
    _noticed: Callable[[DataReport], None] = field(repr=False)
    _is_virtual: bool
    _tells_sparseness: bool = True
    data: "RoundData | None" = None
    _vetoes: "Callable[[Source], Vetoes | None]" = field(default=lambda _: None, repr=False)
    _tells_rounded_means: bool = field(default=True, kw_only=True)

    def count(self, source: Source) -> Vectors:
        """Return the round's values from an app's own table. If the app fails, it drops out."""
        return self.round.contribute(
            source,
            self._secret,
            self._noticed,
            self._tells_sparseness,
            self._vetoes,
            tells_rounded_means=self._tells_rounded_means,
        )

    def count_records(self, source: Source) -> Vectors:
        """Return the round's values from the site's records.

        Any failure here may be the records' doing, so it is a fault to be masked, not a reason to
        drop out. A simulated site has no secrets, and its analyst is better off with the error.
        """
        try:
            return self.count(source)
        except SiteError:
            raise
        except Exception as error:
            if self._is_virtual:
                raise
            # The exception's text can quote the records, so the log gets only its type and place.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"line {frame.lineno} of {frame.filename}"
            detail = f"counting failed with {type(error).__name__} at {place}"
            raise RecordsError(Fault.UNREADABLE, detail) from None


class Gate:
    """One site's duties in one study.

    Parameters
    ----------
    node
        The site's policy and log.
    offer
        The study, as it was put to the site at setup.
    me
        The site's id in the sum.
    sites
        The ids of all sites in the sum, if that is settled from the start, as in a federation.

    Attributes
    ----------
    data_release
        The name of the data release that the run is answered from, or "" for none. `contribute`
        sets it, and the protocol keeps it for `follow`.
    """

    def __init__(
        self, node: Node, offer: Offer, me: int, sites: Sequence[int] | None = None
    ) -> None:
        self.node = node
        self._offer = offer
        self._me = me
        self._sites = sites
        self._announce: Callable[[str], None] = lambda _: None
        self.data_release: str | None = None

    @property
    def conditions(self) -> Conditions:
        """What the policy demands of each sum of this study, whoever leaves."""
        return judging.conditions(self.node.policy, self._offer)

    @property
    def repeat_gap(self) -> int:
        """By how many sites this study must differ from an earlier one, if it differs at all."""
        return judging.repeat_gap(self.node.policy, self._offer)

    @property
    def tells_sparseness(self) -> bool:
        """Whether the site says how sparse its strata are, for an unsealed Breslow–Day test."""
        return True

    @property
    def operator_saw_relations(self) -> bool:
        """Whether an approval screen has had the chance to warn of all that `vetoes` is for."""
        return False

    @property
    def tells_rounded_means(self) -> bool:
        """Whether the site lets the keepers round a Table 1's means, and so learn them."""
        return True

    def allowed_checks(self, question: Question) -> data_checks.AllowedChecks:
        """Say which checks on the data the site answers in this study."""
        return judging.allowed_checks(self.node.policy, question)

    def history(self, plan: Plan) -> History:
        """Return the site's earlier answers, as they bear on a plan."""
        history = self.node.history(plan, self._me)
        # In a federation the exposed site decides, and not this one's operator.
        if self._sites is None:
            history.heed_accepted_change()
        return history

    def log_plan(self) -> None:
        """Record the whole study at setup, whatever becomes of it."""
        if not self.node.keeps_log:
            return
        plan = self._offer.plan
        asked = _described(plan.question, plan.possible_releases)
        if checks := data_checks.reveals(plan.question):
            asked["checks"] = [worded(check) for check in checks]
        if self._sites is None and self.node.policy.freezes_data:
            # Stock nodes can share a log, and those of one run have different data sets.
            asked |= {"node": self._me, "holder": self.node.holder(self._me)}
        self.node.log("asked", round="Plan", plan=plan.digest, **asked)

    def judge(self, current: Round | None = None) -> None:
        """Refuse unless the policy allows the study, after all that the site has answered.

        Once the study has begun, `current` brings the levels that are known by then. No record is
        read, so the verdict says nothing about the records.
        """
        plan = current.plan_ahead if current else self._offer.plan
        judging.judge(self.node.policy, self._offer, plan)
        if self._remembers(plan):
            self.history(plan).judge()
        if current is None:
            self._judge_at_setup(plan)
        if self._sites is not None:
            check_size(len(self._sites), self.conditions.minimum)
            if gap := self.repeat_gap:
                self.history(plan).fewest_safe(self._sites, gap)

    def follow(self, data_release: str | None, announce: Callable[[str], None]) -> None:
        """Hold a round to the `data_release` of the run's earlier ones, or None if it is the first.

        `announce` gets lines for the operator about the release, which quote no record.
        """
        self.data_release = data_release
        self._announce = announce

    def check_data_release(self) -> None:
        """Refuse if the site's data release is gone, or was made without the study's columns."""
        plan = self._offer.plan
        releases = None if plan.is_custom else self.node.data_releases
        if releases and (name := releases.current()):
            # An app's own data are compared with the release when the app supplies them.
            is_of_a_file = releases.about(name).source is not None
            columns = [variable.name for variable in plan.question.columns]
            releases.check_columns(name, columns if is_of_a_file else ())

    def before_first_release(self, node: Node) -> None:
        """Take the last chance to refuse before the site's file is frozen. `node` has the lock."""

    def conditions_among(self, sites: Sequence[int], gap: int) -> Conditions:
        """Refuse these sites if they are too like an earlier study's.

        Otherwise return the `conditions`, with a minimum that keeps them unlike whoever leaves.
        """
        conditions = self.conditions
        try:
            fewest = self.history(self._offer.plan).fewest_safe(sites, gap)
        except ExposureError:
            # `site accept` shows the operator these sites.
            detail = "The sites are not those of an earlier study."
            among = {"node": self._me, "sites": sorted(sites)}
            self.node.log("noticed", code=OTHER_SITES, detail=detail, **among)
            raise
        return Conditions(max(conditions.minimum, fewest), conditions.gap)

    def contribute(
        self,
        current: Round,
        count: Callable[[Permit], Vectors],
        tell: Callable[[str], None] = lambda _: None,
    ) -> Vectors:
        """Return the values that the site may add to a round, or refuse.

        `count` reads the site's data, and `tell` gets a line for the site's operator about
        anything amiss in them.
        """
        data = self._round_data()
        self._log_round(current)
        self.judge(current)
        self.check_data_release()
        for budget in current.budgets:
            self._spend(budget)
        vetoes = self._vetoes_for(current, tell)
        if self._sites is not None:
            self.remember(current, self._sites, self.repeat_gap)
        try:
            values = count(self._permit(current, tell, data, vetoes))
            if data:
                data.note_counted(self.before_first_release)
        except RecordsError as fault:
            return self._masked_fault(current, fault, tell)
        finally:
            # Where a log serves several data sets, only the data show whose release it is.
            self.data_release = data.name if data else ""
        if values.layout != current.layout:
            raise SiteError("the ClientApp gave no values of the requested size")
        current.withhold(values, self.allowed_checks(current.question))
        return values

    def remember(self, current: Round, sites: Sequence[int], gap: int) -> None:
        """Record a sum before helping to open it, unless a run in parallel has made it unsafe."""
        node = self.node
        plan = current.plan_ahead
        if not node.keeps_log or judging.counts_as_private(node.policy, plan):
            return
        with node.log_locked():
            if self._remembers(plan):
                history = self.history(plan)
                history.judge()
                history.fewest_safe(sites, gap)
            node.log(EVENT, **msgspec.to_builtins(self._answer(plan, sites)))

    def _answer(self, plan: Plan, sites: Sequence[int]) -> Answer:
        answer = Answer.to(plan, self._me, sites)
        if not (self.node.policy.safeguards.remembers_all_sums and plan.question.variables):
            return answer
        logged = self.node.past().plans.get(answer.plan)
        return answer if logged and logged.encoded else answer.in_full(plan)

    def _remembers(self, plan: Plan) -> bool:
        """Whether earlier answers can count against this plan."""
        policy = self.node.policy
        return policy.remembers_sums and not judging.counts_as_private(policy, plan)

    def _judge_at_setup(self, plan: Plan) -> None:
        """Refuse now a study whose budget would run out half way."""
        if unbound := unbound_columns(self.node.policy, plan):
            self.node.log("unbound", rule="min-cell", columns=unbound, reason="they are not pinned")
        ahead = plan.possible_releases[self._offer.first_round :]
        if budgets := [release.budget for release in ahead if release.budget]:
            with self.node.log_locked():
                self._judge_spending(budgets)

    def _spend(self, budget: Budget) -> None:
        with self.node.log_locked():
            self._judge_spending([budget])
            self.node.log("spent", **spending(budget.epsilon, budget.delta))

    def _judge_spending(self, budgets: Sequence[Budget]) -> None:
        """Refuse if these budgets, on top of all in the log, pass the policy's total."""
        policy = self.node.policy
        if not self.node.keeps_log or policy.total_epsilon is None:
            return
        past = self.node.past()
        if past.has_uncharged_gap:
            raise SiteError(
                "the site cannot tell how much of its privacy budget is left, since its log was "
                "damaged. Its operator must run `fedchi2 site repair` again"
            )
        epsilon = past.epsilon + sum(budget.epsilon for budget in budgets)
        delta = past.delta + sum(budget.delta for budget in budgets)
        judging.judge_spending(policy, epsilon, delta)

    def _round_data(self) -> "RoundData | None":
        """Settle which data release the round is of. All rounds of a run must have the same."""
        data = None
        if not self._offer.plan.is_custom and (releases := self.node.data_releases):
            # A site that freezes nothing is spared the code that reads files.
            from fedchi2_flwr.site.round_data import RoundData

            data = RoundData(
                self.node,
                releases,
                self._announce,
                plan=self._offer.plan.digest,
                holder=self.node.holder(self._me),
                earlier=self.data_release,
                # In a federation that is known only once the round has been judged.
                is_approved=lambda: self.node.policy.approved,
            )
        name = data.name if data else ""
        if self.data_release not in (None, name):
            raise SiteError(RENEWED)
        self.data_release = name
        return data

    def _permit(
        self,
        current: Round,
        tell: Callable[[str], None],
        data: "RoundData | None",
        vetoes: "Callable[[Source], Vetoes | None]",
    ) -> Permit:
        node = self.node

        def noticed(report: DataReport) -> None:
            if not node.keeps_log:
                return
            for issue in report.issues:
                notice = issue.in_full(report.origin)
                node.log("noticed", code=notice.code, detail=worded(notice))
                tell(worded(notice))

        # The blur comes from a lasting secret, so that repeating a study does not average it away.
        blurs = any(
            release.kind is Kind.PER_SITE_SUMS or isinstance(release, SealedSketch)
            for release in current.releases
        )
        # A model's lots do too, so that a repeat does not measure how near it came to a refusal.
        secret = node.secret() if blurs or current.calculation else None
        return Permit(
            current,
            node.own_columns,
            secret,
            noticed,
            node.virtual,
            self.tells_sparseness,
            data,
            vetoes,
            _tells_rounded_means=self.tells_rounded_means,
        )

    def _vetoes_for(
        self, current: Round, tell: Callable[[str], None]
    ) -> "Callable[[Source], Vetoes | None]":
        """Return what casts the round's vetoes. Call it before the answer is remembered."""
        if not current.checked_tables:
            return lambda _: None
        plan = current.plan_ahead
        is_first_answer = plan.digest not in self.node.past().plans
        return partial(self._vetoes, plan, is_first_answer, tell)

    def _vetoes(
        self, plan: Plan, is_first_answer: bool, tell: Callable[[str], None], source: Source
    ) -> "Vetoes | None":
        """Return the tables to withhold, if no operator was told what could undo them."""
        past = self.node.past()
        before = past.vetoes.get(plan.digest, None if is_first_answer else CastVetoes())
        if self.operator_saw_relations or not self.node.policy.checks_cells:
            if before and before.guarded:
                detail = "The site has lifted its vetoes on this study."
                self.node.log("noticed", code=VETOES, detail=detail, plan=plan.digest)
            return None
        # Only a step that counts needs the code for records.
        from fedchi2_flwr.site import vetoes

        cast = vetoes.vetoes_on(plan, past, self.history(plan).related_plans, source)
        if any(cast) or (before and before.guarded):
            detail = vetoes.in_words(cast, plan)
            held = msgspec.to_builtins(vetoes.held_throughout(cast, before), order="deterministic")
            self.node.log("noticed", code=VETOES, detail=detail, plan=plan.digest, **held)
            tell(detail)
        return cast

    def _masked_fault(
        self, current: Round, fault: RecordsError, tell: Callable[[str], None]
    ) -> Vectors:
        if self._may_name(fault):
            raise fault
        tell(f"the records do not fit: {fault}")
        self.node.log("refused", reason=fault.reason, detail=str(fault), masked=True)
        return current.spoiled(fault)

    def _may_name(self, fault: RecordsError) -> bool:
        plan = self._offer.plan
        # A formula decides which cells are needed. So it can make any column's fault depend on one
        # record, as `sex + 0 if weight > 140 else 1` does.
        has_formulas = any(variable.formula for variable in plan.question.definitions)
        is_about_file = not (fault.fault in _ALWAYS_MASKED or plan.is_custom or has_formulas)
        return is_about_file and self._offer.allow_refusals and self.node.policy.names_unfit_files

    def _log_round(self, current: Round) -> None:
        if self.node.keeps_log:
            names = dict.fromkeys(release.name for release in current.releases)
            asked = _described(current.question, current.releases)
            if self.data_release:
                asked["data_release"] = self.data_release
            self.node.log("asked", round=" and ".join(names), **asked)


def _described(question: Question, releases: Sequence[Release]) -> dict[str, Any]:
    """Return the fields of an `asked` entry in the log."""
    methods = dict.fromkeys(release.counts_as(question) for release in releases)
    tables = {table for release in releases for table in release.tables}
    facts = [worded(fact) for release in releases for fact in release.reveals(question)]
    described: dict[str, Any] = {
        "method": ", ".join(methods),
        "releases": list(dict.fromkeys(release.kind for release in releases)),
        "columns": list(dict.fromkeys(variable.name for variable in question.columns)),
    }
    if question.where:
        described["where"] = [str(condition) for condition in question.where]
    definitions = question.definitions
    if formulas := {each.name: str(each.formula) for each in definitions if each.formula}:
        described["formulas"] = formulas
    # A list, since a plan can give a column one range in a table and another in a condition.
    if ranges := [(each.name, *each.range, each.outside) for each in definitions if each.range]:
        described["ranges"] = list(dict.fromkeys(ranges))
    described["tables"] = sum(question.block(table).layers for table in tables)
    described["reveals"] = list(dict.fromkeys(facts))
    return described
