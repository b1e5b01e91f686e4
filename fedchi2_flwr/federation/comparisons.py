"""What a site finds when it holds a study against its other answers, in words for its operator."""

from collections.abc import Iterator

from fedchi2_flwr.federation.approval_gate import ApprovalGate
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.site import judging
from fedchi2_flwr.text import joined


def sentences(site: Site, terms: StudyTerms, gate: ApprovalGate) -> Iterator[str]:
    """Say where this study and another answer could be subtracted. The `gate` has judged it."""
    if site.name in terms.newcomers:
        yield (
            "This site joined after others. If they answered on these columns before it took part, "
            "the difference can show this site's own counts, small ones too. By approving, you "
            "accept that."
        )
    if judging.counts_as_private(gate.node.policy, terms.plan):
        return
    yield from _about_sites(terms, gate)
    if other_checks := gate.history(terms.plan).other_checks:
        yield (
            f"Earlier answers on these columns used {joined(sorted(other_checks))}, and so hid "
            "other counts. Together with this one, they can show a hidden count."
        )


def _about_sites(terms: StudyTerms, gate: ApprovalGate) -> Iterator[str]:
    memberships = gate.history(terms.plan).memberships(terms.site_ids)
    acceptances = gate.node.past().acceptances
    names = {accepted.site: accepted.name for accepted in acceptances.values()}
    names |= {site_id(name): name for name in terms.sites}
    if accepting := memberships.exposed - memberships.exposed_unwillingly:
        exposed = joined(sorted(names[number] for number in accepting))
        yield (
            f"Less an earlier answer, this one can show the own counts of {exposed}. It runs only "
            "where that has been accepted."
        )
    if together := memberships.isolated_with_me:
        isolated = joined(sorted(names[number] for number in together))
        yield (
            f"With the answers of other sets of sites, it can show the counts of {isolated} alone, "
            "small ones too."
        )
