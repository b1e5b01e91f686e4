"""What an operator is told where the site's records may not be those behind an earlier decision."""

from collections.abc import Iterator

from fedchi2_flwr.federation import first_release
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.screen_sentences import Sentence, Statement
from fedchi2_flwr.text import joined


def for_study(site: Site, terms: StudyTerms) -> Iterator[Statement]:
    """Yield the sentences for a study's approval screen. Usually there are none."""
    if change := site.notice_of_change():
        yield Sentence.FILE_CHANGED(change=change)
    past = site.node().past()
    if past.data.is_rebuilt:
        yield Sentence.REBUILT()
    if site.id in past.acceptances and terms.plan.digest in past.plans:
        yield Sentence.ACCEPTED()
    if site.node().data_releases and _may_differ_from_live_answers(site, terms):
        yield Sentence.ANSWERED_LIVE()


def about_approvals(site: Site) -> Iterator[str]:
    """Yield a sentence on the approvals that do not cover the file, if there are any."""
    if stale := first_release.approvals_for_another_file(site, site.node()):
        yield (
            "The file may have changed since these studies were approved or last answered, so "
            f"each needs your approval again: {joined([entry.terms.id for entry in stale])}. If "
            "the file changes often, first freeze it with `fedchi2 site refresh`."
        )
    if any(entry.is_from_before_releases for entry in stale):
        yield (
            "If it was only copied, and holds the same records, `fedchi2 site refresh --unchanged` "
            "keeps the approvals from before the upgrade."
        )


def _may_differ_from_live_answers(site: Site, terms: StudyTerms) -> bool:
    answers = site.node().past().data.live_answers.values()
    times = [answer.began for answer in answers if not answer.columns.isdisjoint(terms.columns)]
    return bool(times) and first_release.was_written_after(site, site.node(), min(times))
