"""`fedchi2 site accept`: an operator accepts that one site's own counts can be worked out."""

from collections.abc import Collection, Iterator
from typing import Annotated

import typer

from fedchi2_flwr.cli import members
from fedchi2_flwr.cli.data_commands import NodeConfig, SiteFolder
from fedchi2_flwr.cli.members import Yes, bullets, say
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation import exposure, storage
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.site.memberships import Memberships, SumOfSites
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.past import CHANGED, Past
from fedchi2_flwr.text import joined

_SCOPE = "That includes counts below min-cell, and every column that both results cover."
_MOST_NODES_LISTED = 10


def accept(
    folder: SiteFolder = None,
    in_place_of: Annotated[
        str | None, typer.Option("--for", help="A removed site that can no longer sign.")
    ] = None,
    yes: Yes = False,
    node_config: NodeConfig = None,
) -> None:
    """Accept that results with and without a site show its counts, so that the sites can change."""
    if folder is not None and node_config is None:
        if in_place_of is None:
            _accept_own_exposure(Site(folder), yes)
        else:
            _accept_for(Site(folder), in_place_of, yes)
        return
    if folder is not None or node_config is None:
        raise InputError("name the site's folder or, for a stock SuperNode, give its --node-config")
    if in_place_of is not None:
        raise InputError("--for is only for a federation, whose sites have names; leave it out")
    # Flower is slow to import, and a federation's site does without it here.
    from fedchi2_flwr.flower.nodes import parsed_node_config

    _accept_change(Node(parsed_node_config(node_config), run_id=0, virtual=False), yes)


def _accept_own_exposure(site: Site, yes: bool) -> None:
    keys = site.keys(site.roster())
    node = site.node()
    release = exposure.release_in_use(node)
    data = "whatever the site's file holds by then"
    if release:
        data = f"up to data release {release}. For a later one you are asked again"
    consequences = [
        "The other sites can then answer without this site where they have answered with it, or "
        "the reverse. The analyst can subtract the two results, and has this site's own counts.",
        _SCOPE,
        "It holds for the results that are given until the other sites get your acceptance, and "
        f"for reruns of those studies, {data}.",
        "You cannot take it back, and you are not asked about a study that leaves you out.",
    ]
    say(*bullets(consequences))
    members.confirm(f"Accept that for {site.name}?", yes)
    path = site.folder / exposure.ACCEPTANCE
    acceptance = exposure.signed_acceptance(site.name, keys, release)
    # Logged first, so that the site knows of every acceptance that the others can be shown.
    exposure.log_acceptance(node, acceptance)
    storage.write_stored(path, acceptance)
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


def _accept_change(node: Node, yes: bool) -> None:
    """Accept the set of sites that a stock node last refused."""
    past = node.past()
    refused = past.refused_change
    if refused is None or past.last_sum is None:
        raise InputError(
            "the node has refused no change of sites that is still to be accepted. Have the "
            "analyst run the study first, and give the node's own config, from the folder that it "
            "runs in"
        )
    own = _own_ids(past)
    consequences = [
        *_about_the_change(past.last_sum, refused, own),
        *_whose_counts(past.sums, refused, own),
        _SCOPE,
        "Flower cannot verify that the other sites agree. Ask them first. Each node that refused "
        "has to decide this for itself, unless it shares this log.",
        "It holds for every study of these sites, whatever data they have by then, until the node "
        "answers with other sites. Another change is refused again.",
    ]
    say(*bullets(consequences))
    members.confirm("Accept this change of sites?", yes)
    node.log(CHANGED, node=refused.node, sites=sorted(refused.sites))
    say(f"Accepted. The node now answers studies of these {len(refused.sites)} sites.")


def _own_ids(past: Past) -> set[int]:
    """Return the ids of the nodes that refused, and of those that share the log with them."""
    answered = {then.sites for then in past.sums if then.node in past.refusing_nodes}
    return past.refusing_nodes | {then.node for then in past.sums if then.sites in answered}


def _about_the_change(last: SumOfSites, refused: SumOfSites, own: set[int]) -> Iterator[str]:
    yield (
        f"The node last answered in a sum of {len(last.sites)} sites, and has refused one of "
        f"{len(refused.sites)}."
    )
    if last.node not in own:
        return
    new = refused.sites - last.sites
    missing = last.sites - refused.sites
    if new:
        yield f"New in it: {_nodes(new)}."
    if missing:
        yield f"Missing from it: {_nodes(missing)}."
    if new and missing:
        yield "A node that restarts can get a new id, and then counts as both."


def _whose_counts(
    earlier: Collection[SumOfSites], refused: SumOfSites, own: set[int]
) -> Iterator[str]:
    """Say whose counts can show. An acceptance waives every earlier sum, and not only the last."""
    if any(then.node not in own for then in earlier):
        yield (
            "The node had another id in an earlier sum, so it cannot tell which of the sites are "
            "the same. The analyst can subtract the results, and what remains may be this node's "
            "own counts, or another site's."
        )
        return
    memberships = Memberships(dict.fromkeys(earlier, frozenset()), refused.sites, refused.node)
    exposed = memberships.exposed
    together = memberships.isolated_with_me
    yield f"The analyst can subtract earlier results, and may get the counts of {_nodes(exposed)}."
    if together - own:
        names = _nodes(together)
        if len(own) == 1:
            names = f"this node and {_nodes(together - own)}"
        yield f"With this one, earlier results give the counts of {names} together."
    elif together:
        yield "With this one, earlier results give this node's own counts."
    if sharing := exposed & own:
        yield f"This log is shared by {_nodes(sharing)}, so your own patients are among these."
    if not (together or sharing):
        yield "These are not your patients."
    yield "The node knows only the sums that it was in. With others, its own counts can show too."


def _nodes(ids: Collection[int]) -> str:
    if len(ids) > _MOST_NODES_LISTED:
        return f"{len(ids)} nodes"
    return joined(f"node {number}" for number in sorted(ids))
