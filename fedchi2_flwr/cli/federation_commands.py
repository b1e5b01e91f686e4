"""`fedchi2 federation` and `fedchi2 analyst`: the coordinator's and the analysts' commands."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedchi2_flwr.cli import members
from fedchi2_flwr.cli.members import Folder, Name, Yes, say
from fedchi2_flwr.federation.coordinator import Coordinator
from fedchi2_flwr.federation.member import Member
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.federation.roster import ROSTER, Roster, read_acceptance, read_card

if TYPE_CHECKING:
    from fedchi2_flwr.federation.status import SiteStatus

app = typer.Typer(no_args_is_help=True, help="Set up, run and inspect a federation.")
analyst_app = typer.Typer(no_args_is_help=True, help="Set up a further analyst of a federation.")
Cards = Annotated[list[Path], typer.Argument(metavar="CARD...", help="Members' card.toml files.")]
FIRST_ANALYST = "analyst"


@app.command()
def init(
    folder: Folder,
    cards: Cards,
    address: Annotated[str, typer.Option(help="HOST:PORT, as the sites will reach it.")],
    analyst: Annotated[str, typer.Option(help="Your name as an analyst.")] = FIRST_ANALYST,
    keeper: Annotated[
        list[str] | None, typer.Option(help="Name three sites. Default: the first three cards.")
    ] = None,
) -> None:
    """Make the certificates, an analyst's key and the federation file."""
    member_cards = list(map(read_card, cards))
    _show(Coordinator.create(folder, address, member_cards, analyst, keeper or ()))


@app.command()
def serve(
    folder: Folder,
    listen: Annotated[
        str | None, typer.Option(help="HOST:PORT to bind, if that is not the address.")
    ] = None,
) -> None:
    """Run the SuperLink until stopped. It launches nothing that is submitted."""
    from fedchi2_flwr.flower.link import superlink

    superlink.serve(Coordinator(folder), listen, members.tell)


@app.command()
def status(
    folder: Folder,
    study: Annotated[Path | None, typer.Option(help="Ask whether each would accept it.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Show which sites are online or busy, and on which version. No record is read."""
    from fedchi2_flwr.flower.link.analyst import Federation
    from fedchi2_flwr.flower.link.link_clock import served_lifetime

    with Federation(folder) as federation:
        sites = federation.status(study)
    lifetime = served_lifetime(Member(folder, "analyst").roster())
    if lifetime and lifetime.is_near_its_end:
        print(f"Warning: {lifetime}.", file=sys.stderr)
    if as_json:
        print(json.dumps(list(map(asdict, sites))))
        return
    width = max(len(site.name) for site in sites)
    for site in sites:
        say(f"{site.name:<{width}}  {_status_text(site)}".rstrip())


@app.command()
def add(
    folder: Folder,
    cards: Cards,
    replace: Annotated[bool, typer.Option("--replace", help="Accept renewed keys.")] = False,
) -> None:
    """Add sites or analysts by their cards."""
    coordinator = Coordinator(folder)
    before = coordinator.roster()
    coordinator.add(list(map(read_card, cards)), replace)
    _show(coordinator, before)


@app.command()
def record(folder: Folder, acceptance: Path) -> None:
    """Put a site's acceptance of its exposure in the federation file, before removing the site."""
    coordinator = Coordinator(folder)
    coordinator.record(read_acceptance(acceptance))
    _show(coordinator)


@app.command()
def remove(folder: Folder, name: str) -> None:
    """Remove a site or an analyst."""
    coordinator = Coordinator(folder)
    before = coordinator.roster()
    coordinator.remove(name)
    _show(coordinator, before)


@app.command()
def renew(
    folder: Folder,
    authority: Annotated[bool, typer.Option("--authority", help="Replace the CA too.")] = False,
    address: Annotated[str | None, typer.Option(help="Move to this HOST:PORT.")] = None,
) -> None:
    """Renew the SuperLink's key and certificate."""
    coordinator = Coordinator(folder)
    coordinator.renew(authority, address)
    lifetime = coordinator.lifetime()
    say(f"The certificate is valid until {lifetime.end:%Y-%m-%d}.")
    if lifetime.is_near_its_end:
        say(f"Warning: {lifetime}.")
    if authority or address:
        _show(coordinator)


@analyst_app.command("init")
def init_analyst(folder: Folder, name: Name) -> None:
    """Make the analyst's keys and public card."""
    members.show_card(Member.create(folder, MemberKeys.fresh("analyst"), name))


@analyst_app.command("join")
def join_analyst(folder: Folder, federation_file: Path, yes: Yes = False) -> None:
    """Show a federation file's members and fingerprint, and join it."""
    members.join(Member(folder, "analyst"), federation_file, yes)


@analyst_app.command("diagnose")
def diagnose_analyst(folder: Folder) -> None:
    """Say which step of connecting fails, and what to change. No site is asked anything."""
    members.diagnose(Member(folder, "analyst"))


@analyst_app.command("renew")
def renew_analyst(folder: Folder) -> None:
    """Make new keys, and a new card for the coordinator."""
    members.renew(Member(folder, "analyst"))


def _status_text(site: "SiteStatus") -> str:
    if site.busy:
        return f"busy     {site.reason}"
    state = f"online   {site.version or '?':<8}" if site.online else "offline"
    verdicts = {True: "would accept", False: "would refuse: ", None: ""}
    return f"{state}  {verdicts[site.accepts]}{site.reason or ''}"


def _show(coordinator: Coordinator, before: Roster | None = None) -> None:
    """Show the new federation file and what to do with it. `before` is the one it replaces."""
    roster = coordinator.roster()
    members.show_roster(roster)
    if before and before.sites.keys() != roster.sites.keys():
        say("A study of all sites is now another study, and needs new approvals.")
        accepting = {acceptance.site for acceptance in roster.acceptances}
        for name in before.sites.keys() - roster.sites.keys() - accepting:
            say(
                f"{name} has not accepted its exposure. The others will refuse columns that they "
                "have answered with it, unless each runs `fedchi2 site accept --for`."
            )
        for name in (before.sites.keys() - roster.sites.keys()) & accepting:
            say(
                f"The acceptance of {name} covers the studies that the others answered before they "
                "got it. If they have answered another with it since, they will refuse those "
                "columns, unless each runs `fedchi2 site accept --for`."
            )
    say(f"Send {coordinator.folder / ROSTER} to every member, to join. It holds nothing secret.")
