"""The public files: a member's card, and the federation file that lists all members.

All trust between members rests on the federation file. Its fingerprint is a hash of its values and
not of its text, so it survives a change of line endings. Operators compare it with each other,
since a coordinator who invented sites could subtract their counts from every sum.
"""

import hashlib
import re
import ssl
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation.storage import Stored, read_stored
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.secagg.primitives import KEY_BYTES
from fedchi2_flwr.secagg.sealing import MIN_KEEPERS
from fedchi2_flwr.text import suggestion
from fedchi2_flwr.wire.codec import Key
from fedchi2_flwr.wire.messages import DataReleaseName

ROSTER = "federation.toml"
MAX_SITES = 500
# The curve with which Flower authenticates a node.
NODE_CURVE = ec.SECP384R1()
Role = Literal["site", "analyst"]

_MOST_LETTERS = 64
_CARD_FINGERPRINT_BYTES = 16
_LAST_PORT = 65535
# An IPv6 address in brackets, or else a name or an IPv4 address, and then the port.
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:]+\]|[a-zA-Z0-9][a-zA-Z0-9.-]*):([0-9]{1,5})")


class Card(Stored, frozen=True):
    """A member's public keys.

    A site's node proves `link_key` to the SuperLink. For an analyst, the SuperLink's secret is
    encrypted to it.
    """

    role: Role
    name: str
    signing_key: Key
    link_key: bytes

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.role == "site":
            # This raises ValueError unless the key is a point of the curve.
            ec.EllipticCurvePublicKey.from_encoded_point(NODE_CURVE, self.link_key)
        elif len(self.link_key) != KEY_BYTES:
            raise InputError("an analyst's link_key has 32 bytes")

    @property
    def fingerprint(self) -> str:
        """A short hash, by which the owner confirms that the federation lists the right card."""
        return _in_groups(digest_of(self)[:_CARD_FINGERPRINT_BYTES])


class Acceptance(Stored, frozen=True):
    """A site's signed word that results with it and without it may be compared; see `exposure`."""

    site: str
    # Random, so that a site can tell a new acceptance from an old one that is brought again.
    serial: Key
    signature: bytes
    # The latest data release that it covers. None if the site does not freeze its data.
    data_release: DataReleaseName | None = None


class Roster(Stored, frozen=True):
    """The federation file: who the members are, and how they reach the SuperLink."""

    # The SuperLink's HOST:PORT.
    address: str
    # The certificate of the federation's own authority, in PEM.
    authority: str
    keepers: tuple[str, ...]
    members: tuple[Card, ...]
    # The SuperLink's secret, encrypted for each analyst.
    access: dict[str, bytes]
    # The sites that were added after the founding, and each site's latest acceptance. Where they
    # are empty they are not encoded, so a file that has neither keeps its fingerprint.
    newcomers: tuple[str, ...] = ()
    acceptances: tuple[Acceptance, ...] = ()
    # The sites whose cards have been replaced, which is likewise not encoded if there are none.
    replaced: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        host_and_port(self.address)
        # Names that differ only in case or in Unicode form would pass for one another.
        names = [unicodedata.normalize("NFKC", card.name).casefold() for card in self.members]
        keys = [key for card in self.members for key in (card.signing_key, card.link_key)]
        if len(set(names)) < len(names) or len(set(keys)) < len(keys):
            raise InputError("two members have the same name or the same key")
        if not MIN_CLIENTS <= len(self.sites) <= MAX_SITES or not self.analysts:
            raise InputError(
                f"a federation needs {MIN_CLIENTS} to {MAX_SITES} sites and an analyst"
            )
        keeping_sites = self.sites.keys() & self.keepers
        if len(self.keepers) != MIN_KEEPERS or len(keeping_sites) != MIN_KEEPERS:
            raise InputError(f"the keepers must be {MIN_KEEPERS} different sites")
        if self.access.keys() != self.analysts.keys():
            raise InputError("access must have one entry for each analyst")
        try:
            self.tls()
        except (ssl.SSLError, ValueError, TypeError):
            raise InputError("authority is not a certificate") from None

    @property
    def sites(self) -> dict[str, Card]:
        """The cards of the members that hold records, by name."""
        return {card.name: card for card in self.members if card.role == "site"}

    @property
    def analysts(self) -> dict[str, Card]:
        """The cards of the members that may ask questions, by name."""
        return {card.name: card for card in self.members if card.role == "analyst"}

    @property
    def digest(self) -> bytes:
        """The hash that every request carries, so that a site with another file refuses it."""
        return digest_of(self)

    @property
    def fingerprint(self) -> str:
        """The digest as operators read it out to each other."""
        return _in_groups(self.digest)

    def tls(self) -> ssl.SSLContext:
        """Return TLS settings that trust the federation's own authority, and no other."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.authority)
        return context

    def chosen(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return these sites in order, or all of them if there are none."""
        chosen = set(names) or set(self.sites)
        unknown = chosen - self.sites.keys()
        if unknown:
            name = min(unknown)
            raise InputError(f"the federation has no site {name!r}. {suggestion(name, self.sites)}")
        return tuple(sorted(chosen))

    def newcomers_among(self, sites: Iterable[str]) -> tuple[str, ...]:
        """Return those of these sites that were added after the founding, in order of name."""
        return tuple(sorted(set(sites).intersection(self.newcomers)))

    def keepers_among(self, sites: Iterable[str]) -> tuple[str, ...]:
        """Return the keepers for a study of these sites, in order of name.

        A keeper that takes no part is replaced by the first other site by name. The analyst cannot
        name keepers, but does choose the sites: in a study of three, those three are the keepers.
        Two keepers can open the pooled table, so the approval screen names them.
        """
        ranked = sorted(sites, key=lambda name: (name not in self.keepers, name))
        return tuple(sorted(ranked[:MIN_KEEPERS]))


def read_card(path: Path) -> Card:
    """Read a member's card, and check its name and keys."""
    return read_stored(path, Card, "a card")


def read_acceptance(path: Path) -> Acceptance:
    """Read a site's acceptance, without verifying it."""
    return read_stored(path, Acceptance, "an acceptance")


def read_roster(path: Path) -> Roster:
    """Read a federation file, and check that it is consistent."""
    return read_stored(path, Roster, "a federation file")


def check_name(name: str) -> None:
    """Refuse a member's name that could mislead on a screen or in a list of names."""
    fits = 0 < len(name) <= _MOST_LETTERS
    has_extra_spaces = name != " ".join(name.split())
    if not fits or not name.isprintable() or "," in name or has_extra_spaces:
        raise InputError(
            f"a name has 1 to {_MOST_LETTERS} printable characters, without commas or extra spaces"
        )


def host_and_port(address: str) -> tuple[str, int]:
    """Split HOST:PORT. An IPv6 host loses its brackets."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[2]) <= _LAST_PORT:
        raise InputError(f"an address is HOST:PORT, such as fed.example.org:9443; got {address!r}")
    return match[1].strip("[]"), int(match[2])


def site_id(name: str) -> int:
    """Number a site by its name, which outlasts its keys, so that logs can compare sets of sites.

    The number is the first 63 bits of the name's SHA-256, and so fits a signed 64-bit integer.
    """
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 1


def digest_of(value: object) -> bytes:
    """Hash a value's MessagePack with sorted keys. Stored approvals depend on these bytes."""
    return hashlib.sha256(msgspec.msgpack.encode(value, order="deterministic")).digest()


def _in_groups(digest: bytes) -> str:
    return digest.hex(" ", 2)
