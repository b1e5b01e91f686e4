"""A policy's verdict on a whole plan.

A refusal names its site, so it must tell the analyst nothing about that site's records. Every
verdict here therefore depends only on the policy and on what the analyst sent. It covers all rounds
of the plan at once, since a site that refused halfway would leave two sums that differ by its own
counts. `history` adds what depends on earlier studies.

`judge` asks, in this order:

1. Has the operator approved the study, if the policy requires that?
2. Is each release allowed: its method, its resolution, and the analyst's choices in it?
3. Is each column allowed, and seen only as the site has pinned it, through any formula?
4. May the study leave out the records that it leaves out, or count those that lack a value?
5. May it use its formulas and ranges, which can be aimed at one record?
6. Are records protected as the policy demands, by noise or by withholding small counts?
7. Is the masking strong enough?

Most rules guard against subtraction. Suppose that a policy hides the table of blood group by cough,
and allows its statistic and marginals. These count 130 coughs. A second study marks "AB" as
missing, and its marginals count 127. So 3 people of group AB cough, and a hidden cell is out. A
subgroup, a recut column or a dropped level would do the same, so each needs the policy's permission
or the operator's approval.

Some rules depend on a flag in `policy.safeguards`. Under format 2 all those flags are true, so read
each such rule as always in force. The flags exist so that a file of format 1, which lacks these
rules, keeps its meaning. `Safeguards` says what each one demands.
"""

import math

from msgspec import structs

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.limits import MAX_CLIENTS
from fedchi2_flwr.releases import scale_check
from fedchi2_flwr.releases.data_checks import AllowedChecks
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import Kind, Release
from fedchi2_flwr.releases.rounds import Offer
from fedchi2_flwr.site import formula_rules, pins
from fedchi2_flwr.site.policy import UNRESTRICTED, Policy, fewest_beside, refusal
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.study_wide import DEFAULT_COLLUDING
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.wire.messages import Conditions

# Floating-point error must not tip a comparison: three budgets of 0.1 add up to more than 0.3.
_ROUNDING = 1e-9

# An analyst who is used to one pooled file looks for the site in a column of such a name.
_WORDS_FOR_A_SITE = frozenset({"site", "centre", "center", "clinic", "hospital"})
_FOR_MORE_NOISE = (
    "Ask for a smaller epsilon or delta, or have its operator raise `max-epsilon` or `max-delta`"
)


class BudgetError(SiteError):
    """A study would pass the total budget. How much is left would tell of other studies."""

    def __init__(self) -> None:
        rule = (
            "has too little of its privacy budget left. Ask for a smaller epsilon or delta, or "
            "have its operator raise `total-epsilon` or `total-delta`"
        )
        super().__init__(refusal(rule).reason)


def judge(policy: Policy, offer: Offer, plan: Plan) -> None:
    """Refuse a study unless the policy allows all of it.

    `plan` is the offer's plan with all that is known by now: after discovery, with its levels.

    Raises
    ------
    SiteError
        With the first rule that the study breaks.
    """
    _judge_approval(policy)
    question = _without_pinned_scores(policy, plan.question)
    for release in plan.releases:
        _judge_options(policy, release, question, offer)
    for variable in plan.question.definitions:
        _judge_variable(policy, variable)
    formula_rules.judge_formulas_on_pins(policy, plan.question)
    _judge_subgroup_bounds(policy, plan.question)
    _judge_levels(policy, plan)
    _judge_records_left_out(policy, plan)
    _judge_marks_on_pins(policy, plan)
    formula_rules.judge_counting_the_missing(policy, plan.question)
    if not (policy.permits("subgroups") or _has_capped_noise(policy, plan)):
        formula_rules.judge_formulas_and_ranges(policy, plan.question)
    if counts_as_private(policy, plan):
        _judge_noise(policy)
    elif policy.checks_cells and not plan.is_custom:
        _judge_small_counts(policy, plan)
    _judge_sharing(policy, offer)


def conditions(policy: Policy, offer: Offer) -> Conditions:
    """Return what the site demands of each sum, whoever leaves."""
    return Conditions(_fewest_sites(policy, offer), _gap_between_rounds(policy, offer))


def allowed_checks(policy: Policy, question: Question) -> AllowedChecks:
    """Say which checks on the data the site answers. It takes part in the study either way.

    The keys `count_excluded` and `check_coding` decide, where the policy sets them. Otherwise an
    approval allows every check. With neither, the site answers as follows:

    =====================================  ==============================================
    Check                                  Answered
    =====================================  ==============================================
    The records, with those left out       Without `min_cell`, if no column is pinned
    How the sites code a column            Never
    Whether numbers are on one scale       Never
    Data issues that one record can raise  Without `min_cell`
    Whether a subgroup's values exist      Without `min_cell`, if `discovery` is allowed
    =====================================  ==============================================

    The check of scale shows roughly where a column's numbers lie. So for a column that is pinned
    in intervals or levels, it needs an approval whatever `check_coding` says.
    """
    if policy.count_excluded is not None:
        counts_records = policy.count_excluded
    else:
        # An analyst who defines every column can make a level of the empty cells, and so count
        # them anyway.
        has_pins = any(policy.pinned(variable.name) for variable in question.definitions)
        could_count_anyway = not has_pins and not policy.checks_cells
        counts_records = policy.approved or could_count_anyway

    if policy.check_coding is not None:
        checks_coding = policy.check_coding
        reports_rare_issues = policy.check_coding
    else:
        checks_coding = policy.approved
        reports_rare_issues = policy.approved or not policy.checks_cells

    # Which values exist is what discovery shows.
    tells_values_held = reports_rare_issues and (policy.discovery or policy.approved)
    return AllowedChecks(
        records=counts_records,
        coding=checks_coding,
        rare_issues=reports_rare_issues,
        values_held=tells_values_held,
        scale=checks_coding and (policy.approved or not _scales_pinned_levels(policy, question)),
    )


def repeat_gap(policy: Policy, offer: Offer) -> int:
    """Return by how many sites this study must differ from an earlier one, if it differs at all.

    It is 0, for no limit, where noise protects each record in any comparison.
    """
    if counts_as_private(policy, offer.plan):
        return 0
    return policy.gap(offer.quorum.colluders)


def too_close(gap: int) -> str:
    """Return the words that go between "a set of sites that" and "an earlier study's"."""
    if gap >= MAX_CLIENTS:
        return "is not the same as"
    return f"differs by fewer than {gap} from"


def judge_training(policy: Policy, aggregation: str, clients: int | None) -> None:
    """Judge an upload that is not a secure sum. `clients` is unknown for one in clear."""
    _judge_approval(policy)
    if policy.require_privacy:
        raise refusal("requires differential privacy, which training does not offer")
    if not policy.safeguards.binds_training:
        return
    if aggregation not in policy.methods:
        raise refusal(f"does not allow training with aggregation {aggregation!r}")
    if clients is not None and clients < policy.min_clients:
        raise refusal(f"allows only sums of at least {policy.min_clients} clients")


def judge_spending(policy: Policy, epsilon: float, delta: float) -> None:
    """Refuse if the budgets of all rounds so far, the new ones included, pass the cap."""
    if policy.total_epsilon is None:
        return
    slack = 1 + _ROUNDING
    if epsilon > policy.total_epsilon * slack or delta > policy.total_delta * slack:
        raise BudgetError


def counts_as_private(policy: Policy, plan: Plan) -> bool:
    """Say whether all that the plan can release has as much noise as the policy asks for."""
    return all(_is_private(policy, release) for release in plan.possible_releases)


def is_within_budget(policy: Policy, plan: Plan) -> bool:
    """Say whether the site's total budget bounds all that the study shows of a record."""
    return policy.total_epsilon is not None and counts_as_private(policy, plan)


def _scales_pinned_levels(policy: Policy, question: Question) -> bool:
    pinned = filter(None, map(policy.pinned, scale_check.columns(question)))
    return any(variable.size and not variable.numeric for variable in pinned)


def _fewest_sites(policy: Policy, offer: Offer) -> int:
    plan = offer.plan
    quorum = offer.quorum
    fewest = policy.min_clients
    if any(release.budget for release in plan.releases):
        # The noise is sized for this many finishers.
        fewest = max(fewest, quorum.fewest)
    claims_marginals = any(
        "known_marginals" in release.permissions(plan.question)
        for release in plan.possible_releases
    )
    if claims_marginals and not policy.shows_table:
        # Known marginals can be verified only if nobody leaves.
        fewest = max(fewest, quorum.started)
    if policy.safeguards.outnumbers_colluders:
        fewest = max(fewest, fewest_beside(quorum.colluders))
    return fewest


def _gap_between_rounds(policy: Policy, offer: Offer) -> int:
    """Return how many sites must leave between two sums of one run, if any do."""
    gap = repeat_gap(policy, offer)
    releases = offer.plan.releases
    has_prelude = any(option.prelude for release in releases for option in release.options)
    if len(releases) > 1 and has_prelude and policy is not UNRESTRICTED:
        # One release's marginals, less another's from a later round, are those of whoever left.
        gap = max(gap, policy.min_clients, fewest_beside(offer.quorum.colluders))
    return gap


def _judge_approval(policy: Policy) -> None:
    if policy.require_approval and not policy.approved:
        raise refusal("requires approval, which only a node under `fedchi2 site serve` can have")


def _without_pinned_scores(policy: Policy, question: Question) -> Question:
    """Drop the scores that the site itself has pinned, since they are not the analyst's choice."""
    if not any(variable.scores for variable in question.variables):
        return question
    variables = []
    for variable in question.variables:
        if variable.scores and pins.is_the_sites_own(policy, question, variable):
            variable = structs.replace(variable, scores=())
        variables.append(variable)
    return structs.replace(question, variables=tuple(variables))


def _judge_options(policy: Policy, release: Release, question: Question, offer: Offer) -> None:
    """Refuse unless the release can turn out to be one that is allowed.

    Method "auto" becomes "exact" or "sketch" once the levels are known. Until then one acceptable
    option will do, since the choice is judged again.
    """
    options = [option for option in release.options if _allows_method(policy, option, question)]
    if not options:
        raise _method_refusal(policy, release, question)
    refusals = []
    for option in options:
        try:
            _judge_settings(policy, option, question, offer)
        except SiteError as error:
            refusals.append(error)
        else:
            return
    raise refusals[0]


def _is_private(policy: Policy, release: Release) -> bool:
    """Say whether the release has enough noise. With too little, a noisy table is the table."""
    budget = release.budget
    if not budget:
        return False
    return budget.epsilon <= policy.max_epsilon and budget.delta <= policy.max_delta


def _allows_method(policy: Policy, release: Release, question: Question) -> bool:
    is_private = _is_private(policy, release)
    if policy.require_privacy and not is_private:
        return False
    if is_private and "private" in policy.methods:
        return True
    return not set(policy.methods).isdisjoint(_methods_allowing(policy, release, question))


def _methods_allowing(policy: Policy, release: Release, question: Question) -> list[str]:
    """Return the methods of which the policy must list one, with the usual one first.

    An operator who leaves out "stratified" has refused tests by site, and an analyst must not get
    round that by setting `min_cell`. So "exact" stands in only where `Policy.allows_by_site`.
    """
    if release.per_site_method is None:
        return [release.counts_as(question)]
    if policy.allows_by_site(release.per_site_method):
        return [release.counts_as(question), release.per_site_method]
    return [release.per_site_method]


def _method_refusal(policy: Policy, release: Release, question: Question) -> SiteError:
    bounds = _bounds_of_private(policy)
    all_private = all(_is_private(policy, option) for option in release.options)
    advice = ""
    if question.is_private and not all_private:
        advice += f". {_FOR_MORE_NOISE}"
    if question.is_private and "private" not in policy.methods:
        advice += ". For noisy counts, its operator can add 'private' under `methods`"
    if policy.require_privacy and not all_private:
        return refusal(f"requires differential privacy, with {bounds}{advice}")
    allowed = ", ".join(
        f"private with {bounds}" if method == "private" else method for method in policy.methods
    )
    asked, *_ = _methods_allowing(policy, release, question)
    return refusal(f"does not allow method {asked!r} (it allows: {allowed or 'none'}){advice}")


def _bounds_of_private(policy: Policy) -> str:
    return f"epsilon up to {policy.max_epsilon:g} and delta up to {policy.max_delta:g}"


def _judge_settings(policy: Policy, release: Release, question: Question, offer: Offer) -> None:
    """Judge what the analyst chose within a method that is allowed."""
    finest = policy.finest_resolution
    if release.kind is Kind.PER_SITE_SUMS and policy.finest_per_site_resolution is not None:
        finest = policy.finest_per_site_resolution
    if release.precision and release.precision < finest:
        raise refusal(f"allows no resolution finer than {finest:g}")
    for permission in sorted(release.permissions(question)):
        if not policy.permits(permission):
            rule = f"does not allow {permission.replace('_', '-')}"
            advice = release.advice_on_permission(permission)
            raise refusal(f"{rule}; {advice}" if advice else rule)
    if policy.safeguards.hides_per_site_parts:
        needed = release.fewest_sites(question)
        if offer.quorum.fewest < needed:
            raise refusal(
                f"allows this table's per-site sums only with {needed} sites that must finish"
            )


def _judge_variable(policy: Policy, variable: Variable) -> None:
    """Judge one definition. A derived variable's columns are among the question's definitions."""
    name = variable.name
    if variable.formula is None and not policy.allows_column(name):
        rule = f"does not allow column {name!r}"
        if name.casefold() in _WORDS_FOR_A_SITE:
            rule += "; the site needs no column: to adjust for it, set stratify-by-site instead"
        raise refusal(rule)
    if policy.pinned(name):
        if not pins.is_as_pinned(policy, variable):
            raise pins.PinError(f"allows only its own definition of column {name!r}", variable)
    elif variable.vocabulary:
        _judge_text(policy, variable)


def _judge_text(policy: Policy, variable: Variable) -> None:
    if not policy.allows_searching(variable.name):
        raise refusal(f"does not allow searching column {variable.name!r} as text")
    # Each term is a level that the column is searched for.
    if policy.safeguards.caps_terms and len(variable.vocabulary) > policy.max_levels:
        raise refusal(f"allows at most {policy.max_levels} levels, and so as many terms")


def _judge_subgroup_bounds(policy: Policy, question: Question) -> None:
    """Refuse a subgroup that would recut a pinned column.

    If age is pinned as below 65 and from 65, `age < 65` is allowed. `age < 66` is not, since the
    two would differ by the people of exactly 65.
    """
    for condition in question.conditions:
        pinned = policy.pinned(condition.variable.name)
        if pinned is None or pinned.numeric or not pinned.size:
            continue
        if not condition.keeps_levels_whole:
            raise refusal(f"allows only whole levels of column {pinned.name!r} as a subgroup")


def _judge_levels(policy: Policy, plan: Plan) -> None:
    question = plan.question
    sizes = [variable.size for variable in question.variables]
    for release in plan.releases:
        for table in release.tables:
            _, rows, columns = question.block(table)
            sizes += [rows, columns]
    if plan.discovery:
        _judge_discovery(policy, plan)
        sizes.append(plan.discovery.max_levels)
    if max(sizes, default=0) > policy.max_levels:
        raise refusal(f"allows at most {policy.max_levels} levels; see the study's max_levels")


def _judge_discovery(policy: Policy, plan: Plan) -> None:
    # Discovery publishes a label even if one record has it, so `min_cell` rules it out.
    if policy.discovery and not policy.checks_cells:
        return
    advice = "declare them in a study file"
    if policy.checks_cells and plan.min_cell < policy.min_cell:
        advice += f", and set min_cell to {policy.min_cell}"
    raise refusal(f"does not allow discovering levels; {advice}")


def _judge_records_left_out(policy: Policy, plan: Plan) -> None:
    """Refuse to leave records out, since the marginals are then those of a part of the table."""
    question = plan.question
    is_private = counts_as_private(policy, plan)
    if policy.lets_records_be_left_out or _has_capped_noise(policy, plan):
        return
    if question.where:
        raise refusal("does not allow subgroups")
    if not _allows_marks(policy, question):
        raise refusal("does not allow these marks for missing values")
    # A study with noise always drops undeclared values, since an error would show that one exists.
    drops_undeclared = question.drop_undeclared or question.is_private
    if drops_undeclared and not policy.drop_undeclared and not is_private:
        raise refusal("does not allow drop_undeclared")


def _judge_marks_on_pins(policy: Policy, plan: Plan) -> None:
    """Refuse the analyst's own marks where they would part values that a pin's aliases join."""
    if policy.missing is None or policy.approved or _has_capped_noise(policy, plan):
        return
    for variable in plan.question.columns:
        if not policy.pinned(variable.name):
            continue
        listed = set(map(variable.key, policy.missing))
        if pins.split_by(plan.question.missing, variable) - listed:
            raise refusal(
                f"allows only whole levels of column {variable.name!r} to be marked as missing. "
                "Put a mark that is meant for another column under that column's `missing`"
            )


def _allows_marks(policy: Policy, question: Question) -> bool:
    """Say whether the policy lists every value that the study treats as missing."""
    if policy.missing is None:
        return True
    if not set(question.missing) <= set(policy.missing):
        return False
    return all(
        variable.marks <= set(map(variable.key, policy.missing))
        for variable in question.definitions
        if not policy.pinned(variable.name)
    )


def _has_capped_noise(policy: Policy, plan: Plan) -> bool:
    """Say whether noise protects each record over all runs, however a study is aimed at it."""
    return policy.safeguards.caps_total_noise and counts_as_private(policy, plan)


def _judge_noise(policy: Policy) -> None:
    """Refuse noisy counts that would undo the policy's other rules.

    Each run draws new noise, so the mean of 100 runs has a tenth of one run's. Without a cap on the
    total budget, enough runs give every cell.
    """
    if policy.checks_cells and not policy.chose_noise:
        raise refusal(
            "sets min-cell, which a noisy count escapes, and does not name 'private' under "
            "`methods`. Its operator can add that, and set `total-epsilon`"
        )
    needs_cap = policy.safeguards.caps_total_noise and not policy.shows_table
    if needs_cap and policy.total_epsilon is None:
        raise refusal("sets no total-epsilon, without which repeats would average the noise away")


def _judge_small_counts(policy: Policy, plan: Plan) -> None:
    if plan.question.is_private:
        raise refusal(
            f"withholds counts below {policy.min_cell}, which noise can replace only with "
            f"{_bounds_of_private(policy)}. {_FOR_MORE_NOISE}"
        )
    if plan.min_cell < policy.min_cell:
        raise refusal(
            f"withholds counts below {policy.min_cell}; set min_cell to {policy.min_cell}, with "
            "method 'exact' or 'table'"
        )
    formula_rules.judge_means_of_categories(policy, plan.question)
    if policy.lets_records_be_left_out or not plan.question.variables:
        return
    # With fewer marks, other rows could be withheld, and the two runs subtracted.
    if set(plan.question.missing) != set(policy.missing or ()):
        raise refusal("needs the study to name exactly its marks for missing values")


def _judge_sharing(policy: Policy, offer: Offer) -> None:
    """Refuse masking that a few sites could undo."""
    if policy.unsafe_sharing:
        return
    if offer.unsafe_sharing:
        raise refusal("does not allow unsafe_sharing")
    usual_colluders = math.ceil(DEFAULT_COLLUDING * offer.quorum.started - _ROUNDING)
    if policy.safeguards.assumes_colluders and offer.quorum.colluders < usual_colluders:
        raise refusal(f"does not allow colluding below {DEFAULT_COLLUDING:g}")
