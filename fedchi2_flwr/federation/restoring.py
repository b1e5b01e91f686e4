"""How a site finds out that its folder is an old copy, which lacks a run that it took part in.

Theory of operation
-------------------
A site that is restored from a backup forgets what it has answered since. Its next data release may
then differ by one person from a forgotten one, and neither a refresh nor a screen could say so.
Nothing in the folder shows the loss. But the other sites remember:

1. A site logs a stamp for each run (`site.run_stamps`), and then signs it in its `Hello`.
2. With its first upload, each site logs the stamps of all the others.
3. In a later `Hello` it recalls them to their owners.
4. A site that is reminded of a stamp which its log lacks refuses before it reads a record. It ends
   its approvals, and is from then on like one that lost its folder: each screen warns of that.

A stamp is logged before it is sent, so a run that fails at any point is no forgotten one. A site
whose log was repaired, or whose folder was set up anew, expects to lack the runs before that.

A site goes on recalling a stamp until the owner has uploaded in a later run of the two, and so has
checked it. Otherwise an analyst could wipe it out with a run that only the others finish.

The analyst asks a site that seems to be behind before the others. If it refuses, they have neither
uploaded nor logged the run. So a newer backup that is then put back lacks no run either.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.site.data_log import REBUILT
from fedchi2_flwr.site.run_stamps import RunStamps
from fedchi2_flwr.text import joined
from fedchi2_flwr.wire.federation_messages import MOST_RECALLED, Hello, Recollection

if TYPE_CHECKING:
    from fedchi2_flwr.federation.site_folder import Site
    from fedchi2_flwr.site.node import Node

_FORGOTTEN = (
    "the site's folder lacks a run that it took part in, as after a restore from a backup, so it "
    "cannot compare new answers with that one. Its operator must put back a backup from after its "
    "last run, or else approve the study again"
)


def recollection(stamps: RunStamps, stamp: int, terms: StudyTerms) -> Recollection:
    """Return what a site says of its runs in the `Hello` of the one with this stamp."""
    recalled = tuple(stamps.recalled.get(site, ()) for site in terms.site_ids)
    return Recollection(stamp, stamps.last_upload, recalled)


def sites_behind(hellos: Mapping[str, Hello]) -> list[str]:
    """Return the sites that are reminded of a later run than the last in which they uploaded."""
    return [
        name
        for name, hello in hellos.items()
        if hello.runs and any(stamp > hello.runs.last_upload for stamp in _reminders(hellos, name))
    ]


def refuse_if_forgotten(site: "Site", node: "Node", hellos: Mapping[str, Hello]) -> None:
    """Refuse if the site is reminded of a run that its log lacks, and have its operator asked."""
    if node.data_releases is None:
        return
    with node.log_locked():
        stamps = node.past().stamps
        reminders = _reminders(hellos, site.name)
        forgotten = sorted(stamp for stamp in reminders if not stamps.accounts_for(stamp))
        if not forgotten:
            return
        # The approvals end first, so that a power cut cannot leave one that had no warning.
        for terms in site.approvals.in_state("approved"):
            site.approvals.outdate(terms)
        witnesses = sorted({name for stamp in forgotten for name in reminders[stamp]})
        detail = f"The folder lacks a run that is remembered by {joined(witnesses)}."
        node.log("noticed", code=REBUILT, detail=detail, forgotten=forgotten)
    raise SiteError(_FORGOTTEN)


def to_log(stamps: RunStamps, me: str, hellos: Mapping[str, Hello]) -> dict[str, Any]:
    """Return the fields that the entry of a site's first upload has for later runs."""
    own = hellos[me].runs
    if own is None:
        return {}
    my_place = list(hellos).index(me)
    recalled = {}
    for (name, hello), just_recalled in zip(hellos.items(), own.recalled, strict=True):
        if name == me or hello.runs is None:
            continue
        other = site_id(name)
        kept = stamps.recalled.get(other, ())
        recalls_our_last_run = stamps.last_upload_with.get(other) in hello.runs.recalled[my_place]
        # A replay of our old hello would make it recall that too, but under a stamp we never saw.
        if recalls_our_last_run and hello.runs.last_upload in kept:
            # It knows of its upload in the last run of the two, where it checked the rest.
            kept = tuple(stamp for stamp in kept if stamp not in just_recalled)
        # The oldest stay, so that no number of unfinished runs pushes them out.
        recalled[str(other)] = (*kept[: MOST_RECALLED - 1], hello.runs.stamp)
    return {"stamp": own.stamp, "recalled": recalled}


def _reminders(hellos: Mapping[str, Hello], owner: str) -> dict[int, list[str]]:
    """Return each of a site's stamps that is recalled, with the sites that recall it."""
    place = list(hellos).index(owner)
    reminders: dict[int, list[str]] = {}
    for name, hello in hellos.items():
        for stamp in hello.runs.recalled[place] if hello.runs else ():
            reminders.setdefault(stamp, []).append(name)
    return reminders
