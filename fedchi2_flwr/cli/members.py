"""What the commands of sites and analysts share: showing a federation file, and joining it."""

import sys
import textwrap
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from fedchi2_flwr.errors import InputError, ProtocolError
from fedchi2_flwr.federation.member import CARD, Member
from fedchi2_flwr.federation.roster import Roster, read_roster
from fedchi2_flwr.text import printable

_TEXT_WIDTH = 96

Folder = Annotated[Path, typer.Argument(metavar="DIR", show_default=False)]
Name = Annotated[str, typer.Option(help="The name by which everyone else will know you.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]


def say(*lines: str) -> None:
    """Print lines safely: they can hold another member's text, which must not steer a terminal."""
    for line in lines:
        print(printable(line), flush=True)


def warn(*lines: str) -> None:
    """Print lines safely to the error stream, apart from a list that a script may read."""
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def tell(line: str) -> None:
    """Print a line with the time, for a process that runs for long."""
    say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}")


def bullets(sentences: Iterable[str], depth: int = 1) -> list[str]:
    """Return the wrapped lines of a list, with one item for each sentence."""
    indent = "  " * depth
    wrapper = textwrap.TextWrapper(
        _TEXT_WIDTH, initial_indent=f"{indent}- ", subsequent_indent=f"{indent}  "
    )
    return [line for sentence in sentences for line in wrapper.wrap(printable(sentence))]


def confirm(question: str, yes: bool) -> None:
    """Ask, unless `--yes` was passed, and raise InputError on any answer but yes."""
    if yes:
        return
    print(f"{question} [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("not confirmed, so nothing was changed; answer y, or pass --yes")


def show_roster(roster: Roster) -> None:
    """Print a federation's members, and the fingerprints that they compare with each other."""
    width = max(len(card.name) for card in roster.members)
    say(f"Federation at {roster.address}")
    for card in roster.members:
        role = "site, keeper" if card.name in roster.keepers else card.role
        say(f"  {card.name:<{width}}  {role:<12}  card {card.fingerprint}")
    say(f"Fingerprint: {roster.fingerprint}")


def show_card(member: Member) -> None:
    """Print where a member's public card is, and its fingerprint."""
    say(
        f"Send {member.folder / CARD} to the coordinator. It holds nothing secret.",
        f"Card: {member.card.fingerprint}",
    )


def join(member: Member, path: Path, yes: bool) -> None:
    """Show a federation file and what it changes, and join it once the user confirms."""
    roster = read_roster(path)
    # This refuses a file that does not list the member's card, before anything is shown.
    member.keys(roster)
    show_roster(roster)
    if changes := list(member.changes(roster)):
        say("Since the file that you joined:", *bullets(changes))
    say(
        "Compare the fingerprint with every site directly, and not through the coordinator.",
        "A site that does not confirm it could be the coordinator's invention.",
    )
    confirm("Join this federation?", yes)
    member.join(roster)
    say(f"{member.name} has joined.")


def renew(member: Member) -> None:
    """Make a member's new keys and card, and say when they take effect."""
    member.renew()
    show_card(member)
    say("The old keys stay in use until you join a federation file that lists the new card.")


def diagnose(member: Member) -> None:
    """Print how each step of a member's connection goes, and raise ProtocolError if one fails."""
    # Flower is slow to import, and the other commands do without it.
    from fedchi2_flwr.flower.link import diagnosis

    say(f"{member.name}, connecting to {member.roster().address}")
    for outcome in diagnosis.diagnose(member):
        say(f"  {outcome.step:<12}  {outcome.verdict:<7}  {outcome.seen}")
        if outcome.remedy:
            say(f"  {'':<12}  {'':<7}  {outcome.remedy}.")
        if outcome.verdict == "FAILED":
            raise ProtocolError(f"the connection fails at the step {outcome.step!r}")
    say("The connection works.")
