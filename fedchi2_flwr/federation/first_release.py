"""Which approvals still hold when a site comes to make its first data release.

An approval covers the records that its screen was drawn from, or that it was last answered from.
Once there is a release, only a refresh changes those, and it ends the approval. Before that the
file can change at any time, so the site checks:

    the approval was given   and holds while the file, its mapping and its settings
    by this version          have the bytes that they had for the screen
    before an upgrade        are dated before the study's last answer, or else its approval

Earlier versions kept nothing of the file, so its date is all there is to go by: see `file_dates`.

A file that did not fit the site's only study can be mended without a second approval. Its screen
was drawn from no records, and there is no other answer to subtract.
"""

from datetime import datetime

from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.federation.approvals import Approval, SeenFile
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.site import counting
from fedchi2_flwr.site.node import Node


def seen_now(site: Site, terms: StudyTerms) -> SeenFile | None:
    """Describe the file that a screen is about to be drawn from, unless a release stands for it."""
    node = site.node()
    if node.data_releases and node.data_releases.current():
        return None
    try:
        stamp = site.data_file().stamp()
    except SiteError:
        return SeenFile(source=None, fits=False)
    try:
        records = site.read(counting.wanted_by(terms.plan.question), node)
        counting.check_records(records, terms.plan)
    except InputError:
        return SeenFile(stamp, fits=False)
    return SeenFile(stamp, fits=True)


def is_for_another_file(site: Site, node: Node, approval: Approval) -> bool:
    """Say whether the site has no release yet, and the approval may not cover its file.

    The `node` is the caller's own, since another would wait for a lock that the caller holds.
    """
    releases = node.data_releases
    if releases is None or releases.current():
        return False
    live_answers = node.past().data.live_answers
    if seen := approval.seen:
        is_only_study = not live_answers and len(site.approvals.in_state("approved")) == 1
        if is_only_study and not seen.fits:
            return False
        return bool(site.data_file().changed_since(seen.source))
    if not approval.is_from_before_releases:
        return False
    answer = live_answers.get(approval.terms.plan.digest)
    return was_written_after(site, node, answer.began if answer else approval.since)


def approvals_for_another_file(site: Site, node: Node) -> list[Approval]:
    """Return the approvals that must end when the file, as it is now, becomes the first release."""
    approved = (entry for entry in site.approvals.entries().values() if entry.state == "approved")
    return [entry for entry in approved if is_for_another_file(site, node, entry)]


def was_written_after(site: Site, node: Node, moment: datetime) -> bool:
    """Say whether what the site answers from is dated after a moment that its files record."""
    releases = node.data_releases
    if releases and (name := releases.current()):
        date = releases.about(name).file_date
    else:
        date = site.data_file().date(node.policy_path)
    return date > moment.timestamp()
