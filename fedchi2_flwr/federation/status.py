"""Asking the sites how they are, and whether they would accept a study. No record is read."""

import hashlib
from dataclasses import dataclass

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.federation import signing
from fedchi2_flwr.federation.asking import OTHER_VERSION, TURNED_AWAY, Analyst, SiteTransport
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.text import printable
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.federation_messages import SIGNED, Status

_TIMEOUT_SECONDS = 10
_NO_REPLY = f"connected, and no reply within {_TIMEOUT_SECONDS} s"


@dataclass(frozen=True)
class SiteStatus:
    """Whether a site is there, and whether it would take part in a study.

    `accepts` is None if the site was not asked about a study, or did not say. `reason` says why it
    would refuse, or what was wrong with its reply. A `busy` site is online, and gave no reply in
    time: it may be counting for another study.
    """

    name: str
    online: bool
    version: str | None = None
    accepts: bool | None = None
    reason: str | None = None
    busy: bool = False


def status_of(
    analyst: Analyst, transport: SiteTransport, terms: StudyTerms | None
) -> list[SiteStatus]:
    """Return the status of each site in the study, or in the federation if there is no study."""
    sent, _ = analyst.request("status", terms, _TIMEOUT_SECONDS)
    names = terms.sites if terms else sorted(analyst.roster.sites)
    messages = dict.fromkeys(transport.online().intersection(names), sent)
    replies = dict(analyst.deliver_request(transport, messages, _TIMEOUT_SECONDS))
    silent = messages.keys() - replies.keys()
    # A node that has just died still counted as connected when it was asked.
    busy = silent & transport.online() if silent else set()
    about_study = terms is not None
    return [
        SiteStatus(name, online=True, reason=_NO_REPLY, busy=True)
        if name in busy
        else _status(analyst, name, sent, replies.get(name), about_study)
        for name in names
    ]


def _status(
    analyst: Analyst, name: str, sent: bytes, data: bytes | None, about_study: bool
) -> SiteStatus:
    if data is None:
        return SiteStatus(name, online=False)
    if data == TURNED_AWAY:
        return SiteStatus(name, online=True, reason=OTHER_VERSION)
    try:
        reply = codec.decode(SIGNED, data)
        if reason := analyst.refusal(name, sent, reply):
            return SiteStatus(name, online=True, accepts=False, reason=reason)
        context = hashlib.sha256(sent).digest()
        status = signing.verified(reply, analyst.roster.sites[name], context, Status)
    except MessageError as error:
        return SiteStatus(name, online=True, reason=str(error))
    return SiteStatus(
        name,
        online=True,
        version=printable(status.version),
        accepts=not status.refusal if about_study else None,
        reason=printable(status.refusal) if status.refusal else None,
    )
