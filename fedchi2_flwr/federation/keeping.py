"""A keeper in a federation, which believes no sum and no instruction.

It takes the steps of `secagg.keeper_steps` like any keeper. But the analyst sends only the name of
a step, with what other sites signed as evidence. The keeper adds up the signed uploads itself,
verifies its fellows' replies, and builds its own instruction from them. So an analyst cannot have
it work on a sum of the analyst's choosing, such as one with a count shifted into the small range.
"""

from collections.abc import Sequence

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.federation.transcript import Transcript
from fedchi2_flwr.releases.rounds import Round
from fedchi2_flwr.secagg import keeper, sealing, sequel
from fedchi2_flwr.secagg.calculator.calculation import Calculation
from fedchi2_flwr.secagg.calculator.keeper_memory import Workings
from fedchi2_flwr.secagg.calculator.workings import instruction_for, take_exchange
from fedchi2_flwr.secagg.keeper_steps import KeeperStep, StepInput
from fedchi2_flwr.secagg.sealing import KeeperSecrets, Seal
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.federation_messages import Signed

# Every round has its own context, and so its own keys. None needs a number to tell it apart.
SUM_INDEX = 0


class Keeping:
    """One keeper's work on the sealed sum of a round.

    Attributes
    ----------
    workings
        What it carries through a calculation, from the round before and into the next.
    """

    def __init__(
        self,
        transcript: Transcript,
        current: Round,
        secrets: KeeperSecrets,
        workings: Workings | None = None,
    ) -> None:
        self._transcript = transcript
        self._round = current
        self._keepers = transcript.terms.keeper_ids
        self._seal = Seal(secrets, SUM_INDEX, tuple(sorted(self._keepers)))
        self._progress = keeper.begin(secrets.me, self._keepers)
        self._total: Vectors | None = None
        self.workings = workings
        self._last_calculated: m.Calculated | None = None

    @property
    def steps_left(self) -> list[KeeperStep]:
        """The steps that the keeper has yet to take, the next one first."""
        return self._progress.steps_left(self._round)

    @property
    def sequel(self) -> Calculation | None:
        """The calculation that the check has called for, while the keeper has a part in it left."""
        return sequel.due(self._progress, self._round)

    def take(self, evidence: Sequence[Signed]) -> m.KeeperReply:
        """Take the next step. The first brings every site's upload, ahead of other evidence."""
        step = self.steps_left[0]
        total, evidence = self._total_and_rest(evidence)
        replies = self._verified(evidence, step.after)
        given = StepInput(self._keepers, total, replies, self._progress.batch)
        instruction = step.build(given, self._progress.role)
        self._progress, reply = keeper.take(self._seal, self._progress, self._round, instruction)
        return reply

    def take_sequel(self, evidence: Sequence[Signed], calculation: Calculation) -> m.Calculated:
        """Take the next exchange of the `sequel`, given the other two's replies to the last."""
        instruction = self._instruction(evidence, calculation)
        self._progress, reply = sequel.take(self._seal, self._progress, self._round, instruction)
        # The programs' calculation begins afresh.
        self._last_calculated = reply if self.sequel else None
        return reply

    def calculate(self, evidence: Sequence[Signed], calculation: Calculation) -> m.Calculated:
        """Take the next exchange of the programs, given the other two's replies to the last."""
        instruction = self._instruction(evidence, calculation)
        self.workings, reply = take_exchange(
            self._seal, self.workings, calculation, self._round.layout.sealed, instruction
        )
        self._last_calculated = reply
        return reply

    def _instruction(self, evidence: Sequence[Signed], calculation: Calculation) -> m.Calculate:
        total, evidence = self._total_and_rest(evidence)
        me = self._seal.me
        replies = {me: self._last_calculated} if self._last_calculated else {}
        keepers = self._transcript.terms.keepers
        fellows = [name for name in keepers if site_id(name) != me] if replies else []
        verified = self._transcript.verified(evidence, fellows, m.Calculated)
        replies |= dict(zip(map(site_id, fellows), verified, strict=True))
        return instruction_for(me, self._keepers, calculation, total, replies)

    def _total_and_rest(self, evidence: Sequence[Signed]) -> tuple[Vectors, Sequence[Signed]]:
        if self._total is None:
            sites = len(self._transcript.terms.sites)
            self._total = self._add_up(evidence[:sites])
            evidence = evidence[sites:]
        return self._total, evidence

    def _verified(
        self, evidence: Sequence[Signed], earlier: KeeperStep | None
    ) -> Sequence[m.KeeperReply]:
        """Return the other keepers' replies to the `earlier` step, and accept nothing else."""
        if earlier is None:
            if evidence:
                raise MessageError("the server invented, left out or repeated a site")
            return []
        signers = [self._transcript.terms.keepers[role.value] for role in earlier.needed]
        return self._transcript.verified(evidence, signers, earlier.reply)

    def _add_up(self, signed: Sequence[Signed]) -> Vectors:
        """Return the total, and take in the seeds that came with the other keepers' uploads."""
        total, uploads = self._transcript.add_up(signed, self._round)
        secrets = self._seal.secrets
        boxes = {}
        for name, upload in zip(self._transcript.terms.sites, uploads, strict=True):
            if site_id(name) in secrets.channels:
                boxes[site_id(name)] = upload.seeds.get(secrets.me, b"")
        self._seal = Seal(sealing.accept(secrets, boxes), SUM_INDEX, self._seal.dealers)
        return total
