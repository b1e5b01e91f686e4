"""The folder of a site or an analyst: its keys, its card, and the federation that it joined."""

import os
from collections.abc import Iterator
from pathlib import Path

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation import exposure
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.federation.roster import ROSTER, Card, Role, Roster, read_card, read_roster
from fedchi2_flwr.federation.storage import make_folder, write_stored
from fedchi2_flwr.site.parsed_files import Parsed

CARD = "card.toml"
KEYS = "private.key"
# Renewed keys wait here until the federation lists them, so that the member stays in meanwhile.
_NEXT_KEYS = "private.key.next"


class Member:
    """A folder that `fedchi2 site init` or `fedchi2 analyst init` made.

    Its files are read afresh each time, so a running node sees a renewed key or a new federation
    file.
    """

    def __init__(self, folder: str | os.PathLike[str], role: Role) -> None:
        self.folder = Path(folder)
        self.role = role
        self._roster: Parsed[Roster] = Parsed(self.folder / ROSTER)
        self._keys: Parsed[MemberKeys] = Parsed(self.folder / KEYS, self.folder / _NEXT_KEYS)
        if not (self.folder / CARD).is_file() or self.card.role != role:
            commands = f"`fedchi2 {role} init`"
            if role == "analyst":
                commands = f"`fedchi2 federation init` or {commands}"
            raise InputError(f"{folder} was not made by {commands}")
        self.name = self.card.name

    @classmethod
    def create(cls, folder: Path, keys: MemberKeys, name: str) -> "Member":
        """Write a new member's keys and card, unless the folder has some already."""
        card = keys.card(name)
        make_folder(folder, KEYS, CARD)
        keys.save(folder / KEYS)
        write_stored(folder / CARD, card)
        return cls(folder, card.role)

    @property
    def card(self) -> Card:
        """The member's newest card, which the federation may not list yet."""
        return read_card(self.folder / CARD)

    @property
    def has_joined(self) -> bool:
        """Whether the folder holds a federation file."""
        return (self.folder / ROSTER).exists()

    def roster(self) -> Roster:
        """Read the federation file that the member has joined."""
        if not self.has_joined:
            raise InputError(f"{self.folder} has no federation yet; run `fedchi2 {self.role} join`")
        return self._roster.get(lambda: read_roster(self.folder / ROSTER))

    def keys(self, roster: Roster) -> MemberKeys:
        """Read those of the member's keys that this federation file lists, or refuse."""
        return self._keys.get(lambda: MemberKeys.read(self._listed_keys(roster)), roster)

    def renew(self) -> Card:
        """Make new keys and a new card. A renewal that the federation has yet to list is kept."""
        path = self.folder / _NEXT_KEYS
        if self.has_joined:
            # Earlier new keys that are listed by now become the current ones, and make room.
            self.join(self.roster())
        if not path.exists():
            MemberKeys.fresh(self.role).save(path)
        write_stored(self.folder / CARD, MemberKeys.read(path).card(self.name))
        return self.card

    def join(self, roster: Roster) -> None:
        """Adopt a federation file. If it lists renewed keys, they replace the old ones."""
        keys = self._listed_keys(roster)
        # A running node reconnects whenever the file is written.
        if self._joined_or_none() != roster:
            write_stored(self.folder / ROSTER, roster)
        os.replace(keys, self.folder / KEYS)

    def changes(self, roster: Roster) -> Iterator[str]:
        """Say how a federation file differs from the one that the member has joined."""
        old = self._joined_or_none()
        if old is None:
            return
        before = {card.name: card for card in old.members}
        after = {card.name: card for card in roster.members}
        for name, card in (before | after).items():
            if name not in before:
                yield f"{card.role} {name} is new"
            elif name not in after:
                yield f"{card.role} {name} was removed"
            elif before[name] != card:
                yield f"{card.role} {name} has new keys, and keeps its place in approved studies"
        for acceptance in exposure.new_acceptances(old, roster):
            yield f"site {acceptance.site} accepts that results with and without it show its counts"
        for part in ("address", "authority", "keepers"):
            if getattr(old, part) != getattr(roster, part):
                yield f"the {part} changed"

    def _joined_or_none(self) -> Roster | None:
        """Treat a damaged copy as none, since it must not keep the member from joining again."""
        try:
            return self.roster()
        except InputError:
            return None

    def _listed_keys(self, roster: Roster) -> Path:
        for path in (self.folder / _NEXT_KEYS, self.folder / KEYS):
            if path.exists() and MemberKeys.read(path).card(self.name) in roster.members:
                return path
        raise InputError(
            f"the federation file does not list {self.name} with the keys in {self.folder}; send "
            f"{self.folder / CARD} to the coordinator"
        )
