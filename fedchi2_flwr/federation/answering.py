"""A site's answer to each message from the SuperLink, of which it believes nothing unsigned.

Theory of operation
-------------------
A message is one of two kinds.

- A *signed request* begins a run. The site verifies that a listed analyst signed it, that both
  have the same federation file, and that it has not seen the request before. Then its gate judges
  the study. If that passes, the site starts a `SiteRun`.
- An *encrypted step* continues a run. The gate judges again before each upload and each step of a
  keeper, so a policy that is tightened or an approval that is revoked takes effect at once.

A site *accepts* a request when it logs its nonce, and a step when it decrypts under the run's next
key. Either can happen only once, and only an accepted message is worked on:

    the message                         the reply                    the run    the log
    is accepted                         the answer, or a refusal     goes on,   has it
                                                                     or ends
    came before, and its reply is kept  the same bytes               unchanged  unchanged
    came before, or may have            a refusal                    unchanged  unchanged
    is anything else                    a refusal                    unchanged  has it

A request beyond its analyst's `allowance` is not accepted yet: the reply says when to send it
again. The last two kinds are reported only within an allowance of their own.

So a sender may repeat whatever was not answered, and only a run's own analyst can end it.
docs/internals/security.md has the argument. Whatever goes wrong, the node lives on.
"""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from fedchi2_flwr.errors import FedChi2Error, InputError, MessageError, SiteError
from fedchi2_flwr.federation import allowance, exposure, restoring, signing
from fedchi2_flwr.federation.allowance import Allowance
from fedchi2_flwr.federation.approval_gate import ApprovalGate
from fedchi2_flwr.federation.kept_replies import KeptReplies
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.federation.roster import Roster
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.site_run import SiteRun, patience_with
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.releases.rounds import Round
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.site.counting import RecordSource
from fedchi2_flwr.site.data_log import RENEWED
from fedchi2_flwr.site.gate import Permit
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.version import VERSION
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.federation_messages import (
    ON_THE_WIRE,
    SIGNED,
    STATEMENTS,
    STEPS,
    Encrypted,
    Later,
    Signed,
    Statement,
    Status,
    Step,
    StudyRequest,
)

_MOST_REQUEST_BYTES = 4 * 2**20
# How many more columns than the policy allows a plan may name, and still be logged in full.
_MOST_COLUMNS_UNASKED = 100
_MOST_LETTERS_OF_A_TYPE = 80
_NO_SUCH_RUN = (
    "the site has no such study in progress: it is over, or the node has restarted; ask again"
)
# Who sent a message that was not accepted, and how long its refusal is kept. No member's name is
# empty.
_STRANGER = ""
_STRANGER_SECONDS = 60
# When to ask again for a place among the runs, and the least that is worth waiting.
_SECONDS_FOR_A_PLACE = 1.0
_LEAST_WAIT_SECONDS = 0.05
_SECONDS_BETWEEN_NOTES_OF_SLOWING = 3600


class _StaleError(MessageError):
    """A message that the site may have answered before, so that it must not be logged again."""


class _Reply(NamedTuple):
    """A reply, whom it is for, and for how many seconds they may ask for it again."""

    message: Signed | Encrypted
    sender: str
    seconds: float


class _Turn(NamedTuple):
    """The hash of the message in hand, and the site's files as they were when it came."""

    message_hash: bytes
    roster: Roster
    keys: MemberKeys
    node: Node


class _Account:
    """What one analyst may still ask. Polling the status does not slow its studies."""

    def __init__(self) -> None:
        self.requests = {
            purpose: Allowance(allowance.REQUESTS_AT_ONCE, allowance.SECONDS_PER_REQUEST)
            for purpose in ("run", "status")
        }
        self.notes_of_slowing = Allowance(1, _SECONDS_BETWEEN_NOTES_OF_SLOWING)


class Responder:
    """A site that serves its federation. It answers one message at a time, from any thread.

    `tell` gets a line for the operator about each study and each refusal.
    """

    def __init__(self, site: Site, tell: Callable[[str], None] = lambda _: None) -> None:
        self._site = site
        self._tell = tell
        self._lock = threading.RLock()
        # By the hash of the request that began each.
        self._runs: dict[bytes, SiteRun] = {}
        self._replies: defaultdict[str, KeptReplies] = defaultdict(KeptReplies)
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._reports = Allowance(allowance.REPORTS_AT_ONCE, allowance.SECONDS_PER_REPORT)
        self._unreported = 0
        # Reading a long log takes a moment, which should not fall on the first question.
        with suppress(InputError):
            site.node().past()
            site.approvals.entries()

    def answer(self, data: bytes, run_id: int) -> bytes:
        """Return the reply to one message, and the same again if the message is repeated.

        `run_id` is Flower's, and serves only the log.
        """
        message_hash = hashlib.sha256(data).digest()
        with self._lock:
            self.forget_stale()
            for replies in self._replies.values():
                if kept := replies.get(message_hash):
                    return kept
            roster = self._site.roster()
            turn = _Turn(message_hash, roster, self._site.keys(roster), self._site.node(run_id))
            reply = self._reply_to(data, turn)
            encoded = codec.encode(reply.message)
            if reply.seconds:
                self._replies[reply.sender].keep(message_hash, encoded, reply.seconds)
            return encoded

    def note_foreign(self, kind: str, run_id: int) -> None:
        """Log a Flower message that is not part of this protocol, and gets no answer."""
        if not self._may_report():
            return
        kind = kind[:_MOST_LETTERS_OF_A_TYPE]
        self._tell(f"Ignored a message of type {kind!r} from run {run_id}")
        self._site.node(run_id).log("foreign", type=kind, **self._omitted())

    def forget_stale(self) -> None:
        """Drop the secrets and records of abandoned runs, and the replies that nobody awaits.

        This never waits. A thread that is busy answering has just done the same.
        """
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._runs = {key: run for key, run in self._runs.items() if not run.is_over}
            for replies in self._replies.values():
                replies.drop_expired()
        finally:
            self._lock.release()

    def _reply_to(self, data: bytes, turn: _Turn) -> _Reply:
        try:
            message = codec.decode(ON_THE_WIRE, data)
            if isinstance(message, Encrypted):
                return self._reply_to_step(message, turn)
            return self._reply_to_request(message, turn)
        except Exception as error:
            # Whatever went wrong, the node must live on, and say nothing of its records.
            if self._may_report():
                self._record_refusal(error, turn.node, was_accepted=False)
            return _Reply(
                self._signed(turn, m.Refused(_reason(error))), _STRANGER, _STRANGER_SECONDS
            )

    def _reply_to_request(self, signed: Signed, turn: _Turn) -> _Reply:
        """Accept a request and reply to it. An exception means that it was not accepted."""
        request = _verified_request(signed, turn.roster)
        terms = None
        about: dict[str, object] = {"purpose": request.purpose, "analyst": signed.signer}
        if request.terms is not None:
            terms = _verified_terms(request.terms, signed.signer, turn.roster)
            about |= {"study": terms.digest, "sites": terms.sites}
        with turn.node.log_locked():
            if request.key.hex() in turn.node.past().nonces:
                raise _StaleError("the site has seen this request before, and refuses a replay")
            # Only now is it known to be the analyst's doing, and not that of someone who replays.
            if seconds := self._charge(signed, request, turn.node):
                later = Later(max(seconds, _LEAST_WAIT_SECONDS))
                return _Reply(self._signed(turn, later), signed.signer, seconds=0)
            stamp = turn.node.past().stamps.fresh()
            if request.purpose == "run":
                about["stamp"] = stamp
            turn.node.log("received", **about, nonce=request.key.hex())
        try:
            reply = self._signed(turn, self._begin(request, terms, turn, stamp))
        except Exception as error:
            reply = self._refusal(error, turn)
        return _Reply(reply, signed.signer, patience_with(request))

    def _reply_to_step(self, message: Encrypted, turn: _Turn) -> _Reply:
        """Accept a step and reply to it. An exception means that it was not accepted."""
        run = self._runs.get(message.run)
        if run is None:
            raise _StaleError(_NO_SUCH_RUN)
        try:
            content = run.channel.decrypt(message)
        except MessageError as error:
            raise _StaleError(str(error)) from None
        # Taken out first, so that any failure ends the site's part for good.
        del self._runs[message.run]
        reply: Signed | Encrypted
        try:
            reply = self._continue(run, codec.decode(STEPS, content), turn)
        except Exception as error:
            reply = self._refusal(error, turn)
        else:
            if not run.is_over:
                self._runs[message.run] = run
        return _Reply(reply, run.terms.analyst, run.patience)

    def _charge(self, signed: Signed, request: StudyRequest, node: Node) -> float:
        """Count a request against its analyst's allowance, or return how long it must wait."""
        analyst = signed.signer
        account = self._accounts[analyst]
        requests = account.requests[request.purpose]
        seconds = requests.seconds_to_wait()
        if not seconds and request.purpose == "run" and not self._make_place_for(analyst):
            seconds = _SECONDS_FOR_A_PLACE
        if not seconds:
            requests.take(1 + len(signed.body) // allowance.BYTES_PER_REQUEST)
        elif account.notes_of_slowing.take():
            self._tell(f"{analyst} asks more than the rate limit allows, and has to wait")
            node.log("slowed", analyst=analyst)
        return seconds

    def _make_place_for(self, analyst: str) -> bool:
        """Say whether the analyst may begin a run, if need be in place of one that it has left."""
        own = {key: run for key, run in self._runs.items() if run.terms.analyst == analyst}
        if len(own) < allowance.RUNS_AT_ONCE:
            return True
        stalest = max(own, key=lambda key: own[key].seconds_overdue)
        if not own[stalest].seconds_overdue:
            return False
        del self._runs[stalest]
        return True

    def _may_report(self) -> bool:
        """Say whether a message that was not accepted may be reported, or else count it."""
        if self._reports.take():
            return True
        if not self._unreported:
            self._tell("Too many stray messages: they are turned away, and only some are reported")
        self._unreported += 1
        return False

    def _omitted(self) -> dict[str, int]:
        """Return the field that tells the log how many reports it has missed since the last."""
        omitted = self._unreported
        self._unreported = 0
        return {"omitted": omitted} if omitted else {}

    def _begin(
        self, request: StudyRequest, terms: StudyTerms | None, turn: _Turn, stamp: int
    ) -> Statement:
        node = turn.node
        if request.purpose == "status" or terms is None:
            return self._status(terms, node)

        gate = ApprovalGate(self._site, terms, node.run_id, may_wait=True)
        # A plan with far more columns than the site allows is refused, and must not fill the log.
        most_columns = _MOST_COLUMNS_UNASKED + len(node.policy.columns or ())
        if len(set(terms.columns)) <= most_columns:
            gate.log_plan()
        gate.judge()
        gate.check_data_release()
        release = exposure.release_in_use(node)
        runs = restoring.recollection(node.past().stamps, stamp, terms)
        name = self._site.name
        run = SiteRun(turn.roster, request, terms, turn.message_hash, name, release, runs)
        self._runs[turn.message_hash] = run
        self._tell(f"Taking part in study {terms.id}, for {terms.analyst}")
        return run.hello

    def _status(self, terms: StudyTerms | None, node: Node) -> Status:
        try:
            if terms:
                gate = ApprovalGate(self._site, terms, node.run_id)
                gate.judge()
                gate.check_data_release()
        except InputError as error:
            if not isinstance(error, SiteError):
                # One of the site's own files is at fault, and the analyst is pointed to the log.
                self._record_refusal(error, node, was_accepted=True)
            return Status(VERSION, _reason(error))
        return Status(VERSION, None)

    def _continue(self, run: SiteRun, step: Step, turn: _Turn) -> Encrypted:
        node = turn.node
        if run.federation != turn.roster.digest:
            raise MessageError(_NO_SUCH_RUN)
        if run.round and step.name not in ("collect", "close"):
            # A keeper's steps open counts too, so they end with the approval.
            ApprovalGate(self._site, run.terms, node.run_id).judge(run.round)
        is_first_step = run.round is None
        reply = run.take(step, partial(self._contribute, run, node.run_id))

        if step.name == "close":
            node.log("closed")
        else:
            what = "masked values" if step.name == "collect" else f"keeper's {step.name}"
            stamps = {}
            if is_first_step:
                hellos = run.transcript.hellos
                stamps = restoring.to_log(node.past().stamps, self._site.name, hellos)
            node.log("released", what=what, bytes=len(codec.encode(reply)), **stamps)
        signed = signing.sign(self._site.name, turn.keys.signing, run.transcript.context, reply)
        return run.channel.send(signed)

    def _contribute(self, run: SiteRun, run_id: int, current: Round) -> Vectors:
        site = self._site
        gate = ApprovalGate(site, run.terms, run_id, data_releases=run.transcript.data_releases)

        def load(permit: Permit, wanted: Wanted) -> Records:
            if wanted in run.records:
                return run.records[wanted]
            if permit.data:
                run.records[wanted] = permit.data.from_file(site.data_file(), wanted)
            else:
                run.records[wanted] = site.read(wanted, gate.node)
            return run.records[wanted]

        def count(permit: Permit) -> Vectors:
            return permit.count_records(RecordSource(partial(load, permit)))

        def tell(line: str) -> None:
            self._tell(f"In study {run.terms.id}: {line}")

        restoring.refuse_if_forgotten(site, gate.node, run.transcript.hellos)
        gate.follow(run.data_release, tell)
        values = gate.contribute(current, count, tell)
        # The other sites have logged the announced release as the one that this sum shows.
        if (gate.data_release or None) != run.hello.data_release:
            raise SiteError(RENEWED)
        run.data_release = gate.data_release
        return values

    def _refusal(self, error: Exception, turn: _Turn) -> Signed:
        self._record_refusal(error, turn.node, was_accepted=True)
        return self._signed(turn, m.Refused(_reason(error)))

    def _record_refusal(self, error: Exception, node: Node, was_accepted: bool) -> None:
        # The text of an exception that is not ours could quote the records.
        detail = type(error).__name__
        if isinstance(error, FedChi2Error):
            detail = str(error)[: m.MAX_REASON_LENGTH]
        self._tell(f"Refused: {detail}")
        if isinstance(error, _StaleError):
            return
        omitted = {} if was_accepted else self._omitted()
        try:
            node.log("refused", reason=_reason(error), detail=detail, **omitted)
        except SiteError as failure:
            self._tell(f"Error: {failure}")

    def _signed(self, turn: _Turn, statement: Statement) -> Signed:
        """Sign a statement in clear, as the reply to the very message in hand."""
        return signing.sign(self._site.name, turn.keys.signing, turn.message_hash, statement)


def is_for_now(reply: bytes) -> bool:
    """Say whether a site's own reply is `Later`, which a transport must not keep and repeat."""
    try:
        return isinstance(codec.decode(STATEMENTS, codec.decode(SIGNED, reply).body), Later)
    except MessageError:
        return False


def _verified_request(signed: Signed, roster: Roster) -> StudyRequest:
    analyst = roster.analysts.get(signed.signer)
    if analyst is None:
        raise MessageError(f"the site's federation file has no analyst {signed.signer!r}")
    if len(signed.body) > _MOST_REQUEST_BYTES:
        raise MessageError(f"the study takes more than {_MOST_REQUEST_BYTES // 2**20} MiB")
    request = signing.verified(signed, analyst, signing.NO_CONTEXT, StudyRequest)
    if request.federation != roster.digest:
        raise MessageError(
            f"the site has another federation file, with fingerprint {roster.fingerprint[:19]}…"
        )
    return request


def _verified_terms(encoded: bytes, signer: str, roster: Roster) -> StudyTerms:
    terms = StudyTerms.received(encoded)
    try:
        terms.check(roster)
    except InputError as error:
        raise MessageError(str(error)) from None
    if terms.analyst != signer:
        raise MessageError("the study names another analyst than the one who signed it")
    return terms


def _reason(error: Exception) -> str:
    """Return what the analyst may know of an error. Other errors can name the site's files."""
    if isinstance(error, SiteError):
        return error.reason[: m.MAX_REASON_LENGTH]
    if isinstance(error, FedChi2Error) and not isinstance(error, InputError):
        return str(error)[: m.MAX_REASON_LENGTH]
    return "the site could not answer; its log says why"
