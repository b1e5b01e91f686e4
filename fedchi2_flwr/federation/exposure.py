"""How a site accepts that results with it and without it can be subtracted.

Theory of operation
-------------------
A sum over five sites, less an earlier one over four, is the fifth site's own table. The four refuse
that (`site.memberships`) unless they can verify that the fifth has accepted it:

==========================  ===========================================  ==========================
The exposed site            accepts by                                   and that covers the sums
==========================  ===========================================  ==========================
was added to a federation   approving terms that name it a newcomer      before its first one
leaves, or comes back       signing an `Acceptance`, which the           until the other site joins
                            coordinator puts in the federation file      that file
was removed, and is silent  nobody: each other operator can accept in    until then
                            its place
==========================  ===========================================  ==========================

A newcomer has no history, so the terms tell it. If the coordinator or the analyst leaves its name
out, the other sites refuse. If the name is there, the newcomer's node takes part only once its
operator has approved such terms, and no site uploads before it has verified every site's signature
on the run. An `Acceptance` counts once, and only with the key that the verifying site already knew.

Whatever a site has verified goes into its log, so no acceptance covers a later sum. A rerun of the
same study on the same sites is no later sum, but a new data release has other records to expose:

- A site that is *absent* is protected by the others. Its acceptance names its data release, and so
  does its signed `Hello` in each run. Once it has answered from a later one, it must accept again.
- A site that is *present* protects itself. If it came late or has ever accepted, the others may
  have answered without it. So it answers from a new release only once its operator has approved a
  study on a screen that says so.
"""

import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.federation.roster import Acceptance, Card, Roster, site_id
from fedchi2_flwr.secagg.primitives import KEY_BYTES
from fedchi2_flwr.site import data_log
from fedchi2_flwr.wire import codec

if TYPE_CHECKING:
    from fedchi2_flwr.site.node import Node

ACCEPTANCE = "acceptance.toml"
# It has no protocol version, since an acceptance may outlast one.
_DOMAIN = "fedchi2 acceptance of exposure"


def release_in_use(node: "Node") -> str | None:
    """Name the data release that the site would answer from, or None if it freezes nothing."""
    releases = node.data_releases
    if releases is None:
        return None
    return releases.current() or releases.next_name()


def refreshed_release(node: "Node") -> str:
    """Name the site's data release if it has replaced another, and else return "".

    A first release may not be made or named yet when its operator approves a study.
    """
    releases = node.data_releases
    if releases is None or len(releases.logged().sizes) < 2:
        return ""
    return releases.current() or ""


def signed_acceptance(name: str, keys: MemberKeys, data_release: str | None = None) -> Acceptance:
    """Return a new acceptance by the site that has these keys, up to a data release of its own."""
    serial = secrets.token_bytes(KEY_BYTES)
    signature = keys.signing.sign(_what_is_signed(name, serial, data_release))
    return Acceptance(name, serial, signature, data_release)


def is_signed_by(acceptance: Acceptance, card: Card | None) -> bool:
    """Say whether the card's owner signed the acceptance."""
    if card is None:
        return False
    key = Ed25519PublicKey.from_public_bytes(card.signing_key)
    signed = _what_is_signed(acceptance.site, acceptance.serial, acceptance.data_release)
    try:
        key.verify(acceptance.signature, signed)
    except InvalidSignature:
        return False
    return True


def new_acceptances(old: Roster | None, new: Roster) -> Iterator[Acceptance]:
    """Yield the genuine acceptances that a federation file adds to the one that was joined.

    The old file's keys come first. It still has the card of a site that has left, and a coordinator
    who swaps a card must not thereby speak for its owner.
    """
    cards = new.sites | (old.sites if old else {})
    for acceptance in new.acceptances:
        is_known = old is not None and acceptance in old.acceptances
        if not is_known and is_signed_by(acceptance, cards.get(acceptance.site)):
            yield acceptance


def log_acceptance(node: "Node", acceptance: Acceptance) -> None:
    """Record a verified acceptance, unless an earlier federation file has brought it already."""
    serial = acceptance.serial.hex()
    with node.log_locked():
        if serial not in node.past().serials:
            name = acceptance.site
            up_to = acceptance.data_release
            node.log("accepted", name=name, site=site_id(name), serial=serial, up_to=up_to)


def log_acceptance_for(node: "Node", name: str) -> None:
    """Record that this site's operator accepts in place of a site that was removed."""
    site = site_id(name)
    up_to = node.past().data_releases.get(site) or data_log.today()
    node.log("accepted", name=name, site=site, serial=None, up_to=up_to)


def _what_is_signed(name: str, serial: bytes, data_release: str | None) -> bytes:
    return codec.encode((_DOMAIN, name, serial, data_release))
