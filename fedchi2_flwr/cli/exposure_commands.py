"""`fedchi2 site accept`: an operator accepts that one site's own counts can be worked out."""

from typing import Annotated

import typer

from fedchi2_flwr.cli import members
from fedchi2_flwr.cli.members import Folder, Yes, bullets, say
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation import exposure, storage
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.federation.site_folder import Site

_SCOPE = "That includes counts below min-cell, and every column that both results cover."


def accept(
    folder: Folder,
    in_place_of: Annotated[
        str | None, typer.Option("--for", help="A removed site that can no longer sign.")
    ] = None,
    yes: Yes = False,
) -> None:
    """Accept that results with and without this site show its counts, so that it can leave."""
    site = Site(folder)
    if in_place_of is None:
        _accept_own_exposure(site, yes)
    else:
        _accept_for(site, in_place_of, yes)


def _accept_own_exposure(site: Site, yes: bool) -> None:
    keys = site.keys(site.roster())
    consequences = [
        "The other sites can then answer without this site where they have answered with it, or "
        "the reverse. The analyst can subtract the two results, and has this site's own counts.",
        _SCOPE,
        "It holds for the results that are given until the other sites get your acceptance, and "
        "for reruns of those studies, even on a later data release. You cannot take it back, and "
        "you are not asked about a study that leaves you out.",
    ]
    say(*bullets(consequences))
    members.confirm(f"Accept that for {site.name}?", yes)
    path = site.folder / exposure.ACCEPTANCE
    storage.write_stored(path, exposure.signed_acceptance(site.name, keys))
    say(f"Send {path} to the coordinator, who must record it before removing this site.")


def _accept_for(site: Site, name: str, yes: bool) -> None:
    if name in site.roster().sites:
        raise InputError(
            f"{name} is still a member, and decides for itself with `fedchi2 site accept`. If it "
            "was removed, join the new federation file first"
        )
    node = site.node()
    if site_id(name) not in node.past().first_sums:
        raise InputError(f"this site has never been in a sum with a site named {name!r}")
    consequences = [
        f"This site can then answer without {name} where it has answered with it. The analyst can "
        f"subtract the two results, and has the counts of {name} alone.",
        _SCOPE,
        f"These are not your patients. Go on only if {name} has agreed, or the federation's "
        "agreement allows it. Each remaining site has to decide this for itself.",
    ]
    say(*bullets(consequences))
    members.confirm(f"Accept that in place of {name}?", yes)
    exposure.log_acceptance_for(node, name)
    say(f"Accepted. Studies without {name} now need only the usual approval.")
