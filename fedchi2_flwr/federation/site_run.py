"""A site's side of one run of a study in a federation.

Theory of operation
-------------------
Every site must finish, so this secure sum is simpler than the one under stock Flower. Each pair of
sites derives a mask from their fresh keys, which one adds and the other subtracts. The masks cancel
in the total of all uploads and in no smaller one. There is no self-mask, and no step that takes a
mask off, so there is nothing that an analyst could gain by calling a site gone.

    step        the evidence that it brings    the site replies with
    collect     every site's Hello             its masked values for the first round
    collect     every site's Upload            those for the next round, if there is one
    tag, ...    see `keeping`                  a keeper's reply, if it is a keeper
    calculate   see `keeping`                  the same, for each exchange of a calculation
    collect     what keeper c has opened       its values for the calculation's next sum

The analyst sends no request for a round. The site derives it from the plan that it approved and
from the total of the round before, which it adds up itself. A site takes the steps in this order
only, and `close` ends the run at any point.
"""

import time
from collections.abc import Callable, Sequence

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.federation.channel import Channel
from fedchi2_flwr.federation.keeping import SUM_INDEX, Keeping
from fedchi2_flwr.federation.roster import Roster, site_id
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.federation.transcript import Transcript
from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.releases.rounds import Request, Round
from fedchi2_flwr.secagg import primitives as p
from fedchi2_flwr.secagg import sealing, wide
from fedchi2_flwr.secagg.vectors import Vectors, apply_masks
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.federation_messages import (
    Hello,
    Recollection,
    Signed,
    Statement,
    Step,
    StepName,
    StudyRequest,
    Upload,
)

# How many of the analyst's timeouts a site waits for its next step. A keeper can sit out an
# exchange, and the analyst needs time between two.
_TIMEOUTS_TO_WAIT = 3
# While the keepers calculate, another site sits out many exchanges. Few take a whole timeout.
_TIMEOUTS_FOR_A_CALCULATION = 10


def patience_with(request: StudyRequest) -> float:
    """Return for how many seconds after a reply the analyst may still send something."""
    return _TIMEOUTS_TO_WAIT * request.timeout


class SiteRun:
    """All that a site holds for one run. It lives in memory only.

    After any exception it must be discarded, so that the site stays out.

    Attributes
    ----------
    hello
        The site's fresh public key, the data release that it has `announced`, and its `runs`.
    patience
        How many seconds it waits for the next step.
    round
        The latest round that it was asked for.
    records
        What it has read, so that all rounds count the same records.
    data_release
        The gate's `data_release`, once a round has been answered.
    """

    def __init__(
        self,
        roster: Roster,
        request: StudyRequest,
        terms: StudyTerms,
        run: bytes,
        name: str,
        announced: str | None,
        runs: Recollection,
    ) -> None:
        self._name = name
        self._me = site_id(name)
        self._key = p.fresh_key()
        self._shared_secrets: dict[int, bytes] = {}
        self._keeping: Keeping | None = None
        self._is_closed = False
        self.patience = patience_with(request)
        self._timeout = request.timeout
        if terms.plan.programs and name not in terms.keepers:
            self.patience *= _TIMEOUTS_FOR_A_CALCULATION
            self._timeout *= _TIMEOUTS_FOR_A_CALCULATION
        self._last_heard = time.monotonic()

        self.terms = terms
        self.federation = roster.digest
        self.transcript = Transcript(roster, terms, run)
        self.hello = Hello(p.public_key(self._key), announced, runs)
        self.channel = Channel.at_site(p.agree(self._key, request.key), run, name)
        self.round: Round | None = None
        self.records: dict[Wanted, Records] = {}
        self.data_release: str | None = None

    @property
    def is_over(self) -> bool:
        """Whether the site has taken its last step, or has waited too long for the next."""
        return not self._steps_due or time.monotonic() - self._last_heard > self.patience

    @property
    def seconds_overdue(self) -> float:
        """For how much longer than the analyst's own timeout it has been silent, or else 0."""
        return max(time.monotonic() - self._last_heard - self._timeout, 0)

    def take(self, step: Step, contribute: Callable[[Round], Vectors]) -> Statement:
        """Return the reply to a step. `contribute` gives the site's values for a round."""
        if step.name == "close":
            self._is_closed = True
            return m.Close()
        if step.name not in self._steps_due:
            raise MessageError(f"step {step.name!r} is out of order")
        reply: Statement
        if self._keeping is None or step.name == "collect":
            self.round = self._next_round(step.evidence)
            reply = self._upload(self.round, contribute(self.round))
        elif sequel := self._keeping.sequel:
            reply = self._keeping.take_sequel(step.evidence, sequel)
        elif step.name == "calculate" and self.round and self.round.calculation:
            reply = self._keeping.calculate(step.evidence, self.round.calculation)
        else:
            reply = self._keeping.take(step.evidence)
        self._last_heard = time.monotonic()
        return reply

    @property
    def _steps_due(self) -> tuple[StepName, ...]:
        if self._is_closed:
            return ()
        if self._keeping and self._keeping.steps_left:
            return (self._keeping.steps_left[0].name,)
        if self._keeping and self._keeping.sequel:
            return ("calculate",)
        if self.round and self.round.is_last:
            return ()
        # A keeper learns only from the evidence whether the calculation needs another sum.
        return ("calculate", "collect") if self._keeping else ("collect",)

    def _next_round(self, evidence: Sequence[Signed]) -> Round:
        if self.round is None:
            self._agree_on_secrets(evidence)
            request = Request()
        elif self.round.calculation:
            request = self.round.follow_up(self._openings(evidence))
        else:
            total, _ = self.transcript.add_up(evidence, self.round)
            request = self.round.following(self.transcript.open_total(total))
            self.transcript.extend(evidence)
        return Round(self.terms.plan, self.terms.quorum, request)

    def _openings(self, evidence: Sequence[Signed]) -> tuple[bytes, ...]:
        """Return what keeper c has signed as opened. It enters the context, and so the masks."""
        (reply,) = self.transcript.verified(evidence, self.terms.keepers[-1:], m.Calculated)
        if self._keeping and self._keeping.workings:
            self._keeping.workings.check_openings(reply.openings)
        self.transcript.extend(evidence)
        return reply.openings

    def _agree_on_secrets(self, hellos: Sequence[Signed]) -> None:
        keys = self.transcript.fresh_keys(hellos)
        if keys.pop(self._name) != self.hello.key:
            raise MessageError("the server swapped this site's key")
        for name, key in keys.items():
            self._shared_secrets[site_id(name)] = p.agree(self._key, key)

    def _upload(self, current: Round, values: Vectors) -> Upload:
        """Mask the values in place."""
        seeds = {}
        if current.layout.sealed and self._name in self.terms.keepers:
            seeds = self._seal(current, values)
        masks = {peer: self._key_with(peer, p.Use.PAIR_MASK) for peer in self._shared_secrets}
        apply_masks(
            values,
            add=[key for peer, key in masks.items() if peer > self._me],
            subtract=[key for peer, key in masks.items() if peer < self._me],
        )
        return Upload(values.to_bytes(), seeds, self.data_release or None)

    def _seal(self, current: Round, values: Vectors) -> dict[int, bytes]:
        """Add this keeper's parts of the seal, and return its boxes of seeds for the other two."""
        fellows = [keeper for keeper in self.terms.keeper_ids if keeper != self._me]
        channels = {peer: self._key_with(peer, p.Use.CHANNEL) for peer in fellows}
        secrets, seeds = sealing.deal(self._me, self.transcript.context, channels)
        wide.add_to(values.sealed, sealing.own_parts(secrets, SUM_INDEX, current.layout.sealed))
        if current.is_past_preludes:
            workings = self._keeping.workings if self._keeping else None
            self._keeping = Keeping(self.transcript, current, secrets, workings)
        return seeds

    def _key_with(self, peer: int, use: p.Use) -> bytes:
        pair = sorted((self._me, peer))
        return p.derive(self._shared_secrets[peer], self.transcript.context, use, *pair)
