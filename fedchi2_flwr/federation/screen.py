"""What an operator reads before approving a study. Nothing in its terms is left out."""

from collections.abc import Iterator

from fedchi2_flwr.federation.site import Site
from fedchi2_flwr.federation.terms import Terms
from fedchi2_flwr.notices import worded
from fedchi2_flwr.releases.base import Kind
from fedchi2_flwr.site import advice
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import joined

Section = tuple[str, list[str]]


def sections(site: Site, terms: Terms) -> list[Section]:
    """Raise SiteError if the site's policy would refuse the study even with an approval."""
    plan, question = terms.plan, terms.plan.question
    node = site.if_approved(terms)
    absent = sorted(site.roster().sites.keys() - set(terms.sites))
    left_out = [f"Left out: {joined(absent)}."] if absent else []
    related = node.history(plan, site.id).related_plans
    return [
        ("Who asks", [terms.analyst]),
        (
            "Who takes part",
            [f"{joined(terms.sites)}. All must finish, or nothing is opened.", *left_out],
        ),
        ("Which columns", list(map(_definition, question.variables))),
        ("Which records", list(_records(question))),
        ("What the analyst learns, about all these sites together", list(_revealed(terms))),
        ("What other sites learn", list(_told(terms))),
        ("What to weigh", list(_cautions(terms, related, bool(absent)))),
    ]


def _definition(variable: Variable) -> str:
    name = repr(variable.name)
    if variable.vocabulary:
        return f"{name}: free text, searched for each of {_quoted(variable.vocabulary)}."
    parts = [f"the categories {_quoted(variable.labels)}"]
    if not variable.labels:
        parts = ["every value that occurs at any site is published as a category"]
    parts += [f"{alias!r} counts as {str(to)!r}" for alias, to in variable.aliases.items()]
    if variable.other is not None:
        parts.append(f"any other value counts as {variable.other!r}")
    if variable.verbatim:
        parts.append("spelling must match exactly")
    if variable.scores:
        parts.append(f"scored {', '.join(map(repr, variable.scores))}")
    return f"{name}: {'; '.join(parts)}."


def _records(question: Question) -> Iterator[str]:
    marks = f", or is {_quoted(question.missing, 'or')}" if question.missing else ""
    yield f"All in the site's file, except where a value is empty{marks}."
    if question.drop_undeclared or question.is_private:
        yield "Records outside the categories are left out too, so this is a study of a subgroup."


def _revealed(terms: Terms) -> Iterator[str]:
    plan, question = terms.plan, terms.plan.question
    yield from advice.revealed(plan, "analyst", most_tables=None)
    for release in plan.possible_releases:
        if budget := release.budget:
            yield f"Noise protects each record, with ε = {budget.epsilon:g}, δ = {budget.delta:g}."
        for name in ("expected", "marginals"):
            if values := getattr(release, name, None):
                yield f"The analyst supplies these {name} values: {values}."
    if any(r.kind is Kind.SEALED_STATISTIC and r.permissions(question) for r in plan.releases):
        yield "The analyst chose how the counts are weighed, and may have aimed at single cells."
    yield "If some site's records do not fit the study: only that, and not which site."


def _told(terms: Terms) -> Iterator[str]:
    plan = terms.plan
    earlier = [
        *(plan.discovery.reveals(plan.question) if plan.discovery else ()),
        *plan.tells_sites(),
    ]
    yield f"All learn {joined(['the study', *map(worded, earlier)])}."
    if plan.min_cell or any(
        r.kind in (Kind.SEALED_STATISTIC, Kind.SKETCH) for r in plan.possible_releases
    ):
        check = ", and which rows are empty, hold small counts or lie in one cell" * bool(
            plan.min_cell
        )
        yield (
            f"The keepers, {joined(terms.keepers)}, also learn the counts that the analyst "
            f"learns{check}."
        )
        yield "Two keepers together could work out the pooled table, but not one site's part of it."


def _cautions(terms: Terms, related: int, leaves_out: bool) -> Iterator[str]:
    if k := terms.plan.min_cell:
        yield f"No pooled count from 1 to {k - 1} is revealed, if no site falsifies its counts."
    elif not terms.plan.question.is_private:
        yield "Small pooled counts can be revealed, and a small table follows from its statistic."
    yield "The study can be repeated. If a site's file changes between two runs, the change shows."
    if related:
        yield (
            f"This site has answered {related} other question(s) on these columns. Subtracting "
            "one answer from another can reveal small groups."
        )
    if leaves_out:
        yield "Compared with a study of all sites, it shows how many records the others hold."


def _quoted(values: tuple[str, ...], last: str = "and") -> str:
    *first, final = map(repr, values or ("",))
    return f"{', '.join(first)} {last} {final}" if first else final
