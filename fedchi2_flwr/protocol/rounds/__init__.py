"""Every request that a client can answer. Clients import this, so it stays free of SciPy."""

import msgspec

from fedchi2_flwr.protocol.rounds.base import CustomSum
from fedchi2_flwr.protocol.rounds.cells import Cells, Marginals, SealedCells
from fedchi2_flwr.protocol.rounds.discovery import Discovery
from fedchi2_flwr.protocol.rounds.encodings import SealedSketch, StableSketch
from fedchi2_flwr.protocol.rounds.fit import SealedFit
from fedchi2_flwr.protocol.rounds.private import NoisyCells, NoisyMarginals, NoisyStableSketch
from fedchi2_flwr.protocol.rounds.sites import ClassTotals, Deviations
from fedchi2_flwr.protocol.rounds.strata import Strata

AnyRequest = (
    CustomSum
    | Discovery
    | Marginals
    | Cells
    | SealedCells
    | SealedSketch
    | StableSketch
    | SealedFit
    | Strata
    | ClassTotals
    | Deviations
    | NoisyCells
    | NoisyMarginals
    | NoisyStableSketch
)
REQUESTS: msgspec.msgpack.Decoder[AnyRequest] = msgspec.msgpack.Decoder(AnyRequest)
