"""The coordinator's folder: the federation file, and what the SuperLink needs.

The coordinator decides who is listed, but no site trusts it: a change takes effect at a site only
when its operator joins the new file. The folder is also that of the federation's first analyst.
"""

import secrets
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from msgspec import structs

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation import access, certificates, exposure
from fedchi2_flwr.federation.member import CARD, KEYS, Member
from fedchi2_flwr.federation.member_keys import MemberKeys, private_pem
from fedchi2_flwr.federation.roster import (
    ROSTER,
    Acceptance,
    Card,
    Roster,
    host_and_port,
    read_roster,
)
from fedchi2_flwr.federation.storage import make_folder, read_private, write, write_stored
from fedchi2_flwr.secagg.sealing import MIN_KEEPERS
from fedchi2_flwr.text import suggestion

AUTHORITY = "authority.pem"
AUTHORITY_KEY = "authority.key"
CERTIFICATE = "server.pem"
SERVER_KEY = "server.key"
SECRET = "superlink.secret"
_FILES = ROSTER, KEYS, CARD, SECRET, AUTHORITY, AUTHORITY_KEY, CERTIFICATE, SERVER_KEY
_SECRET_BYTES = 32


class Coordinator:
    """A folder that `fedchi2 federation init` made, and the changes that can be made to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / SECRET).is_file():
            raise InputError(f"{folder} was not made by `fedchi2 federation init`")

    @classmethod
    def create(
        cls, folder: Path, address: str, cards: Sequence[Card], analyst: str, keepers: Sequence[str]
    ) -> "Coordinator":
        """Found a federation of the cards' owners and a first analyst.

        Without `keepers`, the first three sites are the keepers. Everything is checked before
        anything is written.
        """
        keys = MemberKeys.fresh("analyst")
        authority = certificates.fresh_key()
        secret = _fresh_secret()
        members = (*cards, keys.card(analyst))
        sites = [card.name for card in cards if card.role == "site"]
        roster = Roster(
            address=address,
            authority=certificates.for_authority(authority).decode(),
            keepers=tuple(keepers or sites[:MIN_KEEPERS]),
            members=members,
            access=_access(members, secret),
        )
        make_folder(folder, *_FILES)
        Member.create(folder, keys, analyst)
        write(folder / SECRET, secret, private=True)
        write(folder / AUTHORITY_KEY, private_pem(authority), private=True)
        coordinator = cls(folder)
        coordinator._certify(roster, authority)
        return coordinator

    def roster(self) -> Roster:
        """Read the federation file as it is now, which members may not have joined yet."""
        return read_roster(self.folder / ROSTER)

    def lifetime(self) -> certificates.Lifetime:
        """Read how long the certificates last, and so whether to renew."""
        try:
            server = (self.folder / CERTIFICATE).read_bytes()
            authority = (self.folder / AUTHORITY).read_bytes()
            return certificates.Lifetime.of(server, authority, datetime.now(UTC))
        except (OSError, ValueError):
            raise InputError("a certificate is damaged; run `fedchi2 federation renew`") from None

    def add(self, cards: Sequence[Card], replace: bool) -> None:
        """List new members. With `replace`, a card can take the place of its owner's old one."""
        members = {card.name: card for card in self.roster().members}
        replaced = set()
        for card in cards:
            old = members.get(card.name)
            if old and not (replace and old.role == card.role):
                raise InputError(
                    f"the federation already has the {old.role} {card.name!r}; if these are its "
                    "renewed keys, pass --replace"
                )
            if old and old != card:
                replaced.add(card.name)
            members[card.name] = card
        self._set_members(tuple(members.values()), replaced)

    def remove(self, name: str) -> None:
        """Take a member off the list. If it was a keeper, another site becomes one."""
        members = {card.name: card for card in self.roster().members}
        if name not in members:
            raise InputError(f"the federation has no member {name!r}. {suggestion(name, members)}")
        del members[name]
        self._set_members(tuple(members.values()))

    def record(self, acceptance: Acceptance) -> None:
        """Pass a site's acceptance on to the others, in place of any earlier one of that site."""
        roster = self.roster()
        name = acceptance.site
        if name not in roster.sites:
            raise InputError(
                f"the federation has no site {name!r}. If it was removed already, send its "
                "agreement to the other operators, who each run `fedchi2 site accept --for`"
            )
        if not exposure.is_signed_by(acceptance, roster.sites[name]):
            raise InputError(f"{name} did not sign this with the keys that the federation lists")
        others = [earlier for earlier in roster.acceptances if earlier.site != name]
        roster = structs.replace(roster, acceptances=(*others, acceptance))
        write_stored(self.folder / ROSTER, roster)

    def renew(self, authority: bool, address: str | None) -> None:
        """Issue a new certificate for the SuperLink, and with `authority` a new authority too.

        A new authority or address changes the federation file. A new certificate does not.
        """
        roster = self.roster()
        roster = structs.replace(roster, address=address or roster.address)
        if authority:
            key = certificates.fresh_key()
            roster = structs.replace(roster, authority=certificates.for_authority(key).decode())
            write(self.folder / AUTHORITY_KEY, private_pem(key), private=True)
        else:
            key = self._authority_key()
        self._certify(roster, key)

    def _authority_key(self) -> certificates.CertificateKey:
        data = read_private(self.folder / AUTHORITY_KEY)
        try:
            key = load_pem_private_key(data, password=None)
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, certificates.CertificateKey):
            raise InputError(f"{self.folder / AUTHORITY_KEY} is damaged; renew with --authority")
        return key

    def _certify(self, roster: Roster, authority: certificates.CertificateKey) -> None:
        """Give the SuperLink a new key and certificate, and write the federation file."""
        key = certificates.fresh_key()
        host, _ = host_and_port(roster.address)
        write(self.folder / SERVER_KEY, private_pem(key), private=True)
        write(self.folder / CERTIFICATE, certificates.for_server(authority, key, host))
        write(self.folder / AUTHORITY, roster.authority.encode())
        write_stored(self.folder / ROSTER, roster)

    def _set_members(self, members: tuple[Card, ...], replaced: Collection[str] = ()) -> None:
        old = self.roster()
        # The secret changes too, so that a removed analyst or an old key is locked out.
        secret = _fresh_secret()
        sites = [card.name for card in members if card.role == "site"]
        founders = old.sites.keys() - set(old.newcomers)
        keepers = old.keepers_among(sites)
        if set(keepers) == set(old.keepers):
            # In another order, members who join again would be told that the keepers changed.
            keepers = old.keepers
        roster = Roster(
            address=old.address,
            authority=old.authority,
            keepers=keepers,
            members=members,
            access=_access(members, secret),
            newcomers=tuple(name for name in sites if name not in founders),
            acceptances=old.acceptances,
            replaced=tuple(name for name in sites if name in replaced or name in old.replaced),
        )
        write(self.folder / SECRET, secret, private=True)
        write_stored(self.folder / ROSTER, roster)


def _fresh_secret() -> bytes:
    return secrets.token_hex(_SECRET_BYTES).encode()


def _access(members: Sequence[Card], secret: bytes) -> dict[str, bytes]:
    return {card.name: access.boxed(secret, card) for card in members if card.role == "analyst"}
