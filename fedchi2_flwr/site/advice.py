"""What a policy guarantees and what it leaves open, in words for the site's operator.

`fedchi2 check` and the approval screen print these sentences. None of them decides anything.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from fedchi2_flwr.notices import Notice, worded
from fedchi2_flwr.releases import assurances, data_checks
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import Kind, Release
from fedchi2_flwr.releases.rounds import Offer
from fedchi2_flwr.screen_sentences import Sentence, Statement
from fedchi2_flwr.site import judging
from fedchi2_flwr.site.policy import FORMAT_1_KEYS, Policy
from fedchi2_flwr.study.derivations import inputs_of
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.text import joined_clauses, listing

# What each key of a policy leaves open, when it is set.
_OPENED_BY = {
    "text": "Any allowed column can be searched for words, such as names.",
    "subgroups": (
        "A study can leave out or stratify records, and so ask about any part of them. So can its "
        "formulas and ranges."
    ),
    "drop_undeclared": "A study can leave out the records that its levels do not cover.",
    "known_marginals": "A study can claim to know the marginals. False claims are caught.",
    "free_seeds": "Sketches with different seeds or sizes can add up to the pooled cells.",
    "expected_shares": "Fits to different expected shares can add up to the pooled counts.",
    "unsafe_sharing": "A study can weaken the masking, so that a few sites can unmask this one.",
}


def revealed(plan: Plan, learner: str, most_tables: int | None = 6) -> Iterator[str]:
    """Say what the plan's releases show to the `learner`, who is "server" or "analyst".

    Lists stop after `most_tables` names, unless that is None.
    """
    question = plan.question
    if plan.discovery:
        names = listing((variable.name for variable in question.undeclared), most_tables)
        yield f"The {learner} learns which levels of {names} exist at some site."
    for release in plan.releases:
        tables = listing((title(question, table) for table in release.tables), most_tables)
        if release in plan.programs:
            tables = release.account(question).subject or tables
        first, *fallbacks = release.options
        yield f"For {tables}, the {learner} learns {_facts(first, question)}."
        for option in fallbacks:
            facts = _facts(option, question)
            yield f"If the table turns out too large, the {learner} learns {facts}."


def checked(policy: Policy, plan: Plan, learner: str) -> Iterator[str]:
    """Say what the checks on the data reveal, as far as this site answers them."""
    question = plan.question
    allowed = judging.allowed_checks(policy, question)
    if facts := data_checks.reveals(question, most_columns=None, allowed=allowed):
        yield f"The {learner} also learns {joined_clauses(map(worded, facts))}."


def guarantees(policy: Policy, offer: Offer) -> Iterator[str]:
    """Say what holds for a study that the policy allows."""
    plan = offer.plan
    fewest = judging.conditions(policy, offer).minimum
    yield "This site answers nothing beyond this plan, and logs the plan before it reads a record."
    yield (
        f"Its counts are opened only in a sum of at least {fewest} sites. The other sites enforce "
        "that too."
    )
    if not (offer.allow_refusals and policy.names_unfit_files):
        yield (
            "If its records do not fit the study, the server learns the kind of fault and its "
            "column, but not the site."
        )
    gap = judging.repeat_gap(policy, offer)
    if gap:
        yield (
            f"It refuses a set of sites that {judging.too_close(gap)} an earlier study's. In a "
            "federation, the sites that this would expose can accept it."
        )
    if judging.counts_as_private(policy, plan):
        yield "Its own noise, with that of the other honest sites, protects each record."
    if plan.min_cell:
        yield assurances.promise_in_brief(plan)


def limits_of_trust(policy: Policy, plan: Plan) -> Iterator[str]:
    """Say what no policy can guarantee."""
    if not policy.require_approval:
        yield (
            "Unless this site runs `fedchi2 site serve`, the server must follow the protocol, and "
            "submit no other code to this node."
        )
    if plan.needs_keepers:
        sums = assurances.open_to_two_keepers(plan, "the pooled table")
        yield f"Two keepers together can learn {sums}, and so the sum of all other sites."
    if judging.counts_as_private(policy, plan):
        yield "Repeated runs average the noise away, as far as total-epsilon lets them."
    elif policy.freezes_data:
        yield "Two runs between which a site refreshed its data show the change."
    else:
        yield "Two runs between which the data changed show the change."


def beyond_the_plan(plan: Plan) -> Iterator[str]:
    """Say how the plan's answers can show more than its releases state, in full."""
    for risk in risks(plan):
        yield from risk.in_full


def risks(plan: Plan) -> Iterator[Statement]:
    """Return what `beyond_the_plan` says, as the approval screen has it."""
    releases = plan.possible_releases
    yield Sentence.OWN_GROUP()
    if any(release.kind is Kind.PER_SITE_SUMS for release in releases):
        yield Sentence.SITES_NARROWED().explained(
            "Each site blurs its part of the sums over sites. Several different analyses of the "
            "same records can still leave only a few candidates for each site's own table."
        )
    if plan.question.is_private:
        yield Sentence.UNREADABLE_FILE().explained(
            "The noise does not hide whether the site can read its file. One malformed line stops "
            "the study. So can a number such as 1,234, unless the site names its decimal mark."
        )
    else:
        for name in _recoded_for_means(plan.question):
            yield Sentence.RECODED_MEANS(name=name).explained(
                f"The study turns values of {name!r} into numbers of its own choosing, so their "
                "mean can spell out how many records have each."
            )
        yield from _through_formulas(plan.question)
        yield from _through_ranges(plan.question)
    if any(release.precision for release in releases):
        yield Sentence.SMALL_TABLE()


def left_open(policy: Policy, columns: Sequence[str]) -> Iterator[str]:
    """Say what an analyst can still do. `columns` are those of the file, if the policy has none."""
    if policy.require_approval:
        yield "Two approved studies can be subtracted. The approval screen warns of close ones."
        return
    if policy.require_privacy:
        if policy.total_epsilon is None and not policy.safeguards.caps_total_noise:
            yield "Without total-epsilon, repeating a study averages its noise away."
        return
    yield from _left_open_by_columns(policy, columns)
    if policy.missing is None:
        yield "Any value can be marked as missing, which leaves its records out. Set `missing`."
    if not policy.checks_cells:
        yield "Small pooled counts are opened, and on a small table the statistic shows the cells."
    if policy.min_difference == 0:
        yield "Two runs with and without this site show its marginals."
    if policy.names_unfit_files:
        yield "With allow_refusals, the server learns by name that this site has undeclared values."
    if not policy.safeguards.binds_training:
        yield "Training in clear or under Paillier is allowed, whatever `methods` lists."
    for key, sentence in _OPENED_BY.items():
        if getattr(policy, key):
            yield sentence


def unpinned(policy: Policy, columns: Sequence[str]) -> list[str]:
    """Return those of the columns that the analyst is free to define."""
    return [name for name in columns if not policy.pinned(name)]


def unbound_columns(policy: Policy, plan: Plan) -> list[str]:
    """Return the plan's columns that only their first use binds, for want of a pin or approval."""
    if policy.approved or not policy.checks_cells or not plan.min_cell:
        return []
    return unpinned(policy, [variable.name for variable in plan.question.columns])


def in_format_2(policy: Policy, columns: Sequence[str]) -> str:
    """Return a file with the same settings as a format 1 policy, under the stricter defaults."""
    # Every client imports this module, and only `fedchi2 check` needs to write TOML.
    import tomli_w

    settings: dict[str, Any] = {"format": 2, "columns": list(columns), "methods": policy.methods}
    for key in FORMAT_1_KEYS:
        if key in policy.named:
            settings[key] = getattr(policy, key)
    plain = msgspec.json.decode(msgspec.json.encode(settings))
    if "variables" in plain:
        plain["variables"] = {variable.pop("name"): variable for variable in plain["variables"]}
        for variable in policy.variables:
            if variable.formula:
                plain["variables"][variable.name]["formula"] = str(variable.formula)
    return tomli_w.dumps({key.replace("_", "-"): value for key, value in plain.items()})


def title(question: Question, table: Table) -> str:
    """Name a table by its variables."""
    return " × ".join(question.variables[axis].name for axis in table)


def opened_by(release: Release, question: Question) -> list[Notice]:
    """List what a release reveals, beginning with the round that comes before it."""
    facts = list(release.reveals(question))
    if release.prelude:
        facts = [*release.prelude.reveals(question), *facts]
    return facts


def _facts(release: Release, question: Question) -> str:
    return joined_clauses(map(worded, opened_by(release, question)))


def _recoded_for_means(question: Question) -> list[str]:
    """Return the variables whose aliases go into a mean, their own or a derived variable's."""
    averaged = [variable for variable in question.variables if variable.numeric]
    names = [
        variable.name
        for variable in (*averaged, *inputs_of(averaged, question.definition))
        if any(map(variable.key, variable.aliases.values()))
    ]
    return list(dict.fromkeys(names))


def _through_formulas(question: Question) -> Iterator[Statement]:
    computed = [
        variable.name
        for variable in question.definitions
        if variable.formula and not variable.second_use_of
    ]
    if computed:
        yield Sentence.FORMULAS().explained(
            f"Read the formula of {_all_of(computed)} with care. A formula can single out one "
            "person, such as by giving 0 for all others, and no check for small counts is sure to "
            "notice. A formula can also count a combination that no table of the study shows, such "
            "as the people who are both over 65 and diabetic."
        )
    users: dict[str, list[str]] = defaultdict(list)
    for variable in question.variables:
        for source in question.sources(variable):
            users[canonical(source.name)].append(variable.name)
    shared = {
        column: f"{column!r} goes into each of {_all_of(names)}"
        for column, names in users.items()
        if len(names) > 1
    }
    if shared:
        yield Sentence.SHARED_COLUMN(names=_all_of(list(shared))).explained(
            "Answers that come from the same column can be compared, which can show a small count "
            "or one person's value that neither shows. The column "
            f"{joined_clauses(shared.values())}."
        )


def _through_ranges(question: Question) -> Iterator[Statement]:
    bounded = [variable for variable in question.definitions if variable.range]
    if stopping := [variable.name for variable in bounded if variable.outside == "stop"]:
        yield Sentence.RANGE_STOPS(names=_all_of(stopping)).explained(
            f"One number outside the range of {_all_of(stopping)} stops the run, and so shows that "
            "it exists. Studies with other ranges can close in on the largest or smallest value."
        )
    if altering := [variable.name for variable in bounded if variable.outside != "stop"]:
        yield Sentence.RANGE_ALTERS(names=_all_of(altering)).explained(
            f"Compared with an answer under another range of {_all_of(altering)}, or under none, "
            "this one shows the numbers outside it, which may be one person's."
        )


def _all_of(names: Sequence[str]) -> str:
    return listing(dict.fromkeys(names), most=None)


def _left_open_by_columns(policy: Policy, columns_of_file: Sequence[str]) -> Iterator[str]:
    if policy.columns is None:
        yield "Any column can be used, identifiers too. List `columns`."
    free = unpinned(policy, columns_of_file if policy.columns is None else policy.columns)
    if not free:
        return
    if policy.checks_cells:
        risk = "and the first study of each fixes that for all later ones"
    else:
        risk = "and can recut them to single out a person"
    yield f"The analyst defines {listing(free)}, {risk}. Pin them under `variables`."
