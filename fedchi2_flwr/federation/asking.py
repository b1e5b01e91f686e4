"""The analyst's side of a study in a federation.

Theory of operation
-------------------
The analyst's own process is the server, and the sites do not trust it. All that it can do is ask
for a study, pass on what the sites sign, and add up their uploads:

    exchange           the analyst sends                     each site replies
    setup              its signed request                    a fresh key
    collect            all sites' keys                       its masked values
    collect, again     all sites' uploads, in a later round  its masked values
    the keepers'       all uploads, and then the keepers'    see `secagg.keeper_steps`
                       replies to the step before
    calculate          the same                              see `secagg.calculator.workings`
    collect, again     what keeper c opened, for a program   its masked values

Every site must finish. If one refuses or is silent there is no result. A transport may send the
same bytes again, but no step is ever made anew.
`site_run` is the other side.
"""

import hashlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedchi2_flwr import limits
from fedchi2_flwr.engine.runner import Runner, gathered
from fedchi2_flwr.engine.session import Progress, Reporter
from fedchi2_flwr.engine.study import Study
from fedchi2_flwr.errors import DropoutError, FedChi2Error, InputError, MessageError, RefusalError
from fedchi2_flwr.federation import restoring, signing
from fedchi2_flwr.federation.channel import Channel
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.federation.roster import Roster, site_id
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.federation.transcript import Transcript
from fedchi2_flwr.releases.rounds import Round, Total
from fedchi2_flwr.results.kinds import AnalysisResult, AnyResult
from fedchi2_flwr.secagg import primitives as p
from fedchi2_flwr.secagg.calculator.calculation import Calculation, Openings
from fedchi2_flwr.secagg.calculator.workings import calculate
from fedchi2_flwr.secagg.keeper_steps import KeeperStep, StepInput, open_sealed
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.text import joined, printable
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.federation_messages import (
    ON_THE_WIRE,
    SIGNED,
    Encrypted,
    Hello,
    Later,
    Purpose,
    Signed,
    Step,
    StepName,
    StudyRequest,
)

_CLOSE_SECONDS = 2
# What a transport yields for a site that is there and would not read the message. Such a site
# cannot sign a refusal that this version could verify.
TURNED_AWAY = b""
OTHER_VERSION = (
    "the site could not read the message, most likely because it runs another version of fedchi2; "
    "all members must run the same"
)


class SiteTransport(Protocol):
    """A way to send each of some sites a message, and to get their replies."""

    def online(self) -> set[str]:
        """Return the names of the sites that are connected now."""

    def deliver(
        self, messages: Mapping[str, bytes], timeout: float
    ) -> Iterator[tuple[str, bytes | None]]:
        """Yield each site's reply, or None for one that failed. A silent site yields nothing."""


@dataclass(frozen=True)
class Analyst:
    """A member who may ask for studies, with its private keys and its federation file."""

    name: str
    keys: MemberKeys
    roster: Roster

    def terms(self, study: Study) -> StudyTerms:
        """Return what the sites must approve for this analyst to run the study."""
        plan = study.planned().plan
        return StudyTerms.of(plan, study.common.participation, self.roster, self.name)

    def request(
        self, purpose: Purpose, terms: StudyTerms | None, timeout: float
    ) -> tuple[bytes, X25519PrivateKey]:
        """Return a signed request that can be sent once, and the fresh key that it announces."""
        key = p.fresh_key()
        encoded_terms = terms.encoded if terms else None
        request = StudyRequest(
            purpose, self.roster.digest, p.public_key(key), timeout, encoded_terms
        )
        signed = signing.sign(self.name, self.keys.signing, signing.NO_CONTEXT, request)
        return codec.encode(signed), key

    def refusal(self, site: str, sent: bytes, reply: Signed) -> str | None:
        """Return the site's reason, if the reply is its refusal of the very message `sent`."""
        statement = self._statement_on(site, sent, reply)
        if isinstance(statement, Later):
            return (
                "this analyst has reached the site's rate limit; ask again in "
                f"{math.ceil(statement.seconds)} s, and run fewer studies at once"
            )
        return printable(statement.reason) if isinstance(statement, m.Refused) else None

    def deliver_request(
        self, transport: SiteTransport, messages: Mapping[str, bytes], timeout: float
    ) -> Iterator[tuple[str, bytes | None]]:
        """Deliver a signed request, and again to the sites that say to come back later.

        If that would take longer than the timeout, what they said is yielded as their reply.
        """
        deadline = time.monotonic() + timeout
        while messages:
            waits = {}
            for site, data in transport.deliver(messages, timeout):
                seconds = self._seconds_to_wait(site, messages[site], data)
                if seconds and time.monotonic() + seconds < deadline:
                    waits[site] = seconds
                else:
                    yield site, data
            messages = {site: messages[site] for site in waits}
            if waits:
                time.sleep(max(waits.values()))

    def _seconds_to_wait(self, site: str, sent: bytes, data: bytes | None) -> float:
        try:
            statement = self._statement_on(site, sent, codec.decode(SIGNED, data or b""))
        except MessageError:
            return 0
        return statement.seconds if isinstance(statement, Later) else 0

    def _statement_on(self, site: str, sent: bytes, reply: Signed) -> object:
        """Return what the site signed in reply to the very message `sent`, if it did."""
        context = hashlib.sha256(sent).digest()
        try:
            return signing.verified(reply, self.roster.sites[site], context, object)
        except MessageError:
            return None


class Inquiry:
    """One run of one study, as the analyst drives it."""

    def __init__(
        self,
        analyst: Analyst,
        transport: SiteTransport,
        study: Study,
        progress: Reporter | None = None,
    ) -> None:
        self.terms = analyst.terms(study)
        self._analyst = analyst
        self._transport = transport
        self._study = study
        self._progress = progress
        self._timeout = study.common.participation.timeout

        self._request, self._key = analyst.request("run", self.terms, self._timeout)
        self._run_hash = hashlib.sha256(self._request).digest()
        self._transcript = Transcript(analyst.roster, self.terms, self._run_hash)
        self._channels: dict[str, Channel] = {}
        # The signed replies to the last exchange, which the next one passes on.
        self._evidence: list[Signed] = []
        self._used_keepers = False
        self._data_releases: dict[str, str] = {}

        self._exchanges = 0
        self._bytes_up = 0
        self._bytes_down = 0

    def run(self) -> AnyResult:
        """Return the study's result. After a failure, tell the sites that the run is over."""
        runner = Runner(self._study, self.terms.quorum)
        try:
            runner.run(self._add_up)
        except (FedChi2Error, KeyboardInterrupt):
            self._close()
            raise
        return gathered([self._with_run_details(result) for result in runner.results])

    def _with_run_details(self, result: AnalysisResult) -> AnalysisResult:
        about = (
            f"This was study {self.terms.id}, asked by {self.terms.analyst!r}, whose own process "
            "was the server. The SuperLink saw the question and none of the answers."
        )
        if self._used_keepers:
            about += f" The keepers were {joined(self.terms.keepers)}."
        return replace(
            result,
            sites=self.terms.sites,
            data_releases=self._data_releases,
            keepers=self.terms.keepers if self._used_keepers else (),
            exchanges=self._exchanges,
            bytes_up=self._bytes_up,
            bytes_down=self._bytes_down,
            disclosure=f"{result.disclosure}\n{about}",
        )

    def _add_up(self, current: Round) -> Total:
        """Run one round. A keeper is sent every upload, so together they must fit a message."""
        sites = self.terms.sites
        if len(sites) * current.layout.bytes > limits.MAX_MESSAGE_BYTES:
            raise InputError(
                f"all sites' uploads together pass {limits.MAX_MESSAGE_BYTES // 2**20} MiB; use "
                "fewer columns or levels"
            )
        behind: list[str] = []
        if not self._exchanges:
            self._invite()
            behind = restoring.sites_behind(self._transcript.hellos)
        # A site that has forgotten a run refuses, and the others should not have uploaded by then.
        by_site = self._collect(current, behind)
        by_site |= self._collect(current, [site for site in sites if site not in by_site])
        uploads = [by_site[site] for site in sites]
        total, statements = self._transcript.add_up(uploads, current)
        for site, upload in zip(sites, statements, strict=True):
            if upload.data_release:
                self._data_releases[site] = upload.data_release

        if not current.is_past_preludes:
            self._transcript.extend(uploads)
            self._evidence = uploads
        elif current.layout.sealed:
            return self._open_sealed(current, uploads, total)
        return self._transcript.open_total(total)

    def _collect(self, current: Round, sites: Sequence[str]) -> dict[str, Signed]:
        """Return these sites' uploads, by name."""
        if not sites:
            return {}
        try:
            uploads = self._step("collect", dict.fromkeys(sites, self._evidence))
        finally:
            if current.is_last:
                keepers = self.terms.keepers if current.layout.sealed else ()
                self._keep_channels_to([*keepers, *set(self.terms.sites).difference(sites)])
        return dict(zip(sites, uploads, strict=True))

    def _keep_channels_to(self, sites: Sequence[str]) -> None:
        """A site forgets the run with its last reply, and would refuse a `close` after that."""
        self._channels = {site: end for site, end in self._channels.items() if site in sites}

    def _invite(self) -> None:
        """Send the request, and open a channel to each site with the key in its reply."""
        self._evidence = self._exchange("setup", dict.fromkeys(self.terms.sites, self._request))
        for site in self._transcript.fresh_keys(self._evidence):
            if site not in self._channels:
                raise MessageError(f"{site} sent a key that cannot be used")

    def _open_channels(self, hellos: Mapping[str, Signed]) -> None:
        """Open one to each site that takes part, so that it can be told even if another refuses."""
        for site, signed in hellos.items():
            # A reply that is no valid key ends the run anyway, in `_invite` at the latest.
            with suppress(MessageError):
                (hello,) = self._transcript.verified([signed], [site], Hello)
                secret = p.agree(self._key, hello.key)
                self._channels[site] = Channel.at_analyst(secret, self._run_hash, site)

    def _open_sealed(self, current: Round, uploads: list[Signed], total: Vectors) -> Total:
        """Take the keepers through their steps. Each builds its own instructions."""
        names = {site_id(name): name for name in self.terms.keepers}
        # A keeper gets all uploads with its first step, whichever that is.
        uploads_due = dict.fromkeys(self.terms.keepers, uploads)
        latest: dict[StepName, list[Signed]] = {}

        def ask(step: KeeperStep, given: StepInput) -> dict[int, m.KeeperReply]:
            asked = step.asked(given.keepers)
            signers = [names[keeper] for keeper in asked]
            earlier = latest[step.after.name] if step.after else []
            evidence = {name: uploads_due.pop(name, []) + earlier for name in signers}
            latest[step.name] = self._step(step.name, evidence)
            replies = self._transcript.verified(latest[step.name], signers, step.reply)
            return dict(zip(asked, replies, strict=True))

        checked, squares = open_sealed(current, total, self.terms.keeper_ids, ask)
        self._used_keepers = True
        opened = self._transcript.open_total(total)
        opened = replace(opened, checked=checked, squares=squares, keepers=len(names))
        if sequel := current.sequel(checked):
            opened = replace(opened, sequel=self._calculate(sequel, total, uploads_due))
        if current.calculation is None:
            self._keep_channels_to(())
            return opened
        opened = replace(opened, openings=self._calculate(current.calculation, total, uploads_due))
        # Keeper c's last reply is the evidence for the next sum.
        self._evidence = self._evidence[-1:]
        self._transcript.extend(self._evidence)
        if current.ends_with(opened):
            # Only now can the sites know that no further sum will come.
            self._exchanges += 1
            self._close()
            self._keep_channels_to(())
        return opened

    def _calculate(
        self, calculation: Calculation, total: Vectors, uploads_due: dict[str, list[Signed]]
    ) -> Openings:
        """Take the keepers through a sum's stages."""
        keepers = self.terms.keepers
        self._evidence = []

        def ask(_: Mapping[int, m.Calculate]) -> dict[int, m.Calculated]:
            evidence = {}
            for name in keepers:
                from_fellows = [signed for signed in self._evidence if signed.signer != name]
                evidence[name] = uploads_due.pop(name, []) + from_fellows
            self._evidence = self._step("calculate", evidence)
            replies = self._transcript.verified(self._evidence, keepers, m.Calculated)
            return dict(zip(self.terms.keeper_ids, replies, strict=True))

        return calculate(calculation, total, self.terms.keeper_ids, ask)

    def _step(self, name: StepName, evidence: Mapping[str, list[Signed]]) -> list[Signed]:
        """Send some sites a step, each with its own evidence, and return their signed replies."""
        messages = {}
        for site, signed in evidence.items():
            encrypted = self._channels[site].send(Step(name, tuple(signed)))
            messages[site] = codec.encode(encrypted)
        return self._exchange(name, messages)

    def _exchange(self, stage: str, messages: Mapping[str, bytes]) -> list[Signed]:
        """Return every site's reply, in the order of `messages`, or say who gave none."""
        self._exchanges += 1
        self._bytes_down += sum(map(len, messages.values()))
        replies: dict[str, Signed] = {}
        refusals: dict[str, str] = {}
        offline = None
        awaited = list(messages)
        self._report(stage, awaited, len(messages))

        if stage == "setup":
            delivery = self._analyst.deliver_request(self._transport, messages, self._timeout)
        else:
            delivery = self._transport.deliver(messages, self._timeout)
        for site, data in delivery:
            awaited.remove(site)
            self._report(stage, awaited, len(messages))
            if data is None:
                offline = site
                break
            self._bytes_up += len(data)
            reply = self._read_reply(site, messages[site], data)
            if isinstance(reply, Signed):
                replies[site] = reply
            else:
                refusals[site] = reply
        if stage == "setup":
            self._open_channels(replies)

        # A site that refused has forgotten the run, and one that is gone would not answer `close`.
        # Once a site has gone offline the others are not waited for, so they may well be there.
        gone = [offline] if offline else awaited
        for site in [*refusals, *gone]:
            self._channels.pop(site, None)
        if refusals:
            raise RefusalError(_by_reason(refusals))
        if offline:
            raise DropoutError(f"{offline} went offline, so there is no result")
        if awaited:
            raise DropoutError(
                f"{joined(awaited)} did not reply within {self._timeout:g} s, so there is no result"
            )
        return [replies[site] for site in messages]

    def _read_reply(self, site: str, sent: bytes, data: bytes) -> Signed | str:
        """Return the site's signed statement, yet to be verified, or its reason for refusing."""
        if data == TURNED_AWAY:
            return OTHER_VERSION
        try:
            reply = codec.decode(ON_THE_WIRE, data)
            if not isinstance(reply, Encrypted):
                return self._analyst.refusal(site, sent, reply) or reply
            if site not in self._channels:
                raise MessageError("a message is out of order")
            return self._channels[site].receive(reply, SIGNED)
        except MessageError as error:
            raise MessageError(f"in the reply from {site}, {error}") from None

    def _close(self) -> None:
        """Sites would forget their secrets by themselves, but only after a while."""
        messages = {
            site: codec.encode(channel.send(Step("close")))
            for site, channel in self._channels.items()
        }
        if messages:
            with suppress(FedChi2Error):
                list(self._transport.deliver(messages, _CLOSE_SECONDS))

    def _report(self, stage: str, awaited: Sequence[str], asked: int) -> None:
        if self._progress:
            replies = asked - len(awaited)
            self._progress(Progress(self._exchanges, stage, replies, asked, tuple(awaited)))


def _by_reason(refusals: Mapping[str, str]) -> str:
    sites_by_reason: dict[str, list[str]] = {}
    for site, reason in sorted(refusals.items()):
        sites_by_reason.setdefault(reason, []).append(site)
    sentences = [f"{joined(sites)} refused: {reason}" for reason, sites in sites_by_reason.items()]
    return ". ".join(sentences)
