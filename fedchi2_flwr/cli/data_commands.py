"""`fedchi2 site refresh` and `fedchi2 site status`: the data release that a site answers from."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from fedchi2_flwr.cli import budget_balance, members
from fedchi2_flwr.cli.members import Yes, bullets, say
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation import data_notices, first_release
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.site import data_sets
from fedchi2_flwr.site.data_file import DataFile
from fedchi2_flwr.site.data_releases import DataReleases
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.refreshing import Refresh
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.text import joined, listing

SiteFolder = Annotated[Path | None, typer.Argument(metavar="[DIR]", show_default=False)]
NodeConfig = Annotated[
    str | None, typer.Option(help="For a stock SuperNode, in the place of DIR: its own setting.")
]
Unchanged = Annotated[
    bool,
    typer.Option(
        "--unchanged", help="After an upgrade: the records are those that were last answered from."
    ),
]
Also = Annotated[
    bool,
    typer.Option(
        "--also", help="For a stock SuperNode: the records are of other people, so keep both."
    ),
]

_NOT_FROZEN = (
    "the site reads its file afresh for each study. To answer from a data release, set min-cell or "
    "frozen-data = true in its policy"
)


class _Holder(NamedTuple):
    """A site of either kind. A stock node is no `site`, and has no `file` if its app has data."""

    node: Node
    file: DataFile | None
    site: Site | None


def refresh(
    folder: SiteFolder = None,
    yes: Yes = False,
    node_config: NodeConfig = None,
    unchanged: Unchanged = False,
    also: Also = False,
) -> None:
    """Say how the site's file differs from its data release, and make a new release of it."""
    node, file, site = _holder(folder, node_config)
    if node.data_releases is None:
        raise InputError(_NOT_FROZEN)
    if also and site:
        raise InputError("--also is for a stock SuperNode; a federation's site has one data set")
    renewal = Refresh(node, file, also)
    if unchanged and renewal.current:
        raise InputError("--unchanged is only for a first data release; the site compares the rest")
    if renewal.is_needless:
        say(f"Nothing has changed since data release {renewal.current}.")
        return
    sentences = renewal.account()
    if ending := [terms.id for terms in _ending(site, node, renewal, unchanged)]:
        change = "change" if renewal.current else "may have changed"
        sentences.append(f"These approvals end, since their records {change}: {joined(ending)}.")
    if unchanged:
        sentences.append(
            "Approvals from before the upgrade stay, on your word that no record has changed. If "
            "one has, running a study again shows that person's whole record."
        )
    say(*bullets(sentences))
    members.confirm("Answer from these records from now on?", yes)

    with node.log_locked():
        renewal.check_nothing_happened()
        # The approvals end first, so that a power cut cannot leave one to cover the new records.
        if site:
            for terms in _ending(site, node, renewal, unchanged):
                site.approvals.outdate(terms)
        name = renewal.carry_out()
    say(f"The site now answers from data release {name}.")


def _ending(site: Site | None, node: Node, renewal: Refresh, unchanged: bool) -> list[StudyTerms]:
    """Return the approved studies whose approvals do not cover the new release."""
    if site is None:
        return []
    if renewal.current:
        approved = site.approvals.in_state("approved")
        return [terms for terms in approved if renewal.changes_any_of(terms.columns)]
    stale = first_release.approvals_for_another_file(site, node)
    return [entry.terms for entry in stale if not (unchanged and entry.is_from_before_releases)]


def status(folder: SiteFolder = None, node_config: NodeConfig = None) -> None:
    """Say which data release the site answers from, if its file changed, and its budget left."""
    node, file, site = _holder(folder, node_config)
    _say_data_release(node, file, site)
    for statement in budget_balance.balance(node):
        say(statement.text)


def _say_data_release(node: Node, file: DataFile | None, site: Site | None) -> None:
    releases = node.data_releases
    if releases is None:
        say(f"No data release: {_NOT_FROZEN}.")
        return
    current = releases.current()
    if current is None:
        say("No data release yet. The site makes its first when it first answers a study.")
        if site:
            say(*bullets(data_notices.about_approvals(site)))
        return
    copy = releases.copy(current)
    records = copy.records.weights.sum()
    say(f"Data release {current}: {records:,} records, in {releases.path(current)}")
    say(*bullets(_remarks(node, releases, current, file)))


def _remarks(node: Node, releases: DataReleases, current: str, file: DataFile | None) -> list[str]:
    remarks = []
    if file:
        remarks.append(releases.notice_of_change(current, file) or f"{file.path} is unchanged.")
    known = data_sets.frozen(node)
    if data_sets.last_refused(node):
        remarks.append(
            "The app has supplied other data. To use them, run `fedchi2 site refresh`, with --also "
            "if they are of other people."
        )
    allowed = releases.about(current).allowed
    if later := [name for name in node.policy.columns or () if canonical(name) not in allowed]:
        remarks.append(f"It lacks {listing(later)}. To add them, run `fedchi2 site refresh`.")
    if earlier := [name for name in releases.on_disk() if name != current]:
        remarks.append(f"Kept beside it, in the columns that they answered on: {joined(earlier)}.")
    if others := [str(own.folder) for own in known if own.number != releases.number]:
        remarks.append(f"The log also serves {len(others)} other data set(s), in {joined(others)}.")
    return remarks


def _holder(folder: Path | None, node_config: str | None) -> _Holder:
    if folder is not None and node_config is None:
        site = Site(folder)
        return _Holder(site.node(), site.data_file(), site)
    if folder is not None or node_config is None:
        raise InputError("name the site's folder or, for a stock SuperNode, give its --node-config")
    # Flower is slow to import, and a federation's site does without it here.
    from fedchi2_flwr.flower.nodes import parsed_node_config

    config = parsed_node_config(node_config)
    node = Node(config, run_id=0, virtual=False)
    path = config.get("data-path")
    return _Holder(node, DataFile(str(path), node.reading()) if path else None, None)
