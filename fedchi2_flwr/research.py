"""Hooks for experiments. They offer no privacy, and no analysis falls back to them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from flwr.common import FitRes, Parameters, Scalar
from flwr.server.client_proxy import ClientProxy
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr.flower.client import ArraySource, FedChi2Client
from fedchi2_flwr.flower.in_process import leaving_at_last_upload, run_clients
from fedchi2_flwr.flower.processes import offline_flower
from fedchi2_flwr.flower.strategy import FedChi2Strategy, TotalRes, split_settings
from fedchi2_flwr.protocol import analyses
from fedchi2_flwr.protocol.rounds.cells import Cells
from fedchi2_flwr.protocol.rounds.encodings import StableSketch
from fedchi2_flwr.protocol.rounds.plain import plain_total
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.paillier import PrivateKey as PaillierKey
from fedchi2_flwr.secagg.vectors import Vectors, apply_masks
from fedchi2_flwr.stats.sketch import sketch
from fedchi2_flwr.stats.stable import matrix as paper_matrix
from fedchi2_flwr.stats.tables import Reals

__all__ = [
    "PaillierKey",
    "View",
    "add_mask",
    "offline_flower",
    "paper_matrix",
    "record_view",
    "run_unmasked",
    "sketch",
]


@dataclass(frozen=True, eq=False)
class View:
    """What the last sum gave the server, besides the marginals that are in `result`.

    `values` is the table for "table" and the sketch for "paper". For a sealed method it is z, as
    signed numbers: the table or the sketch under the keepers' masks.
    """

    result: Any
    values: Reals = field(repr=False)


def run_unmasked(arrays: Iterable[ArrayLike], dropped: Iterable[int] = (), **settings: Any) -> Any:
    """Run a study over a plain sum: the same encodings and inference, without masks or keepers."""
    counts = [np.asarray(array) for array in arrays]
    study, federation = split_settings(None, {"shape": counts[0].shape, **settings})
    sources = [ArraySource(partial(np.asarray, array)) for array in counts]
    lost = set(dropped)
    finishers = [source for client, source in enumerate(sources) if client not in lost]
    steps = analyses.analyse(study, federation.quorum(len(sources)))
    request = next(steps)
    while True:
        try:
            request = steps.send(plain_total(request, finishers if request.final else sources))
        except StopIteration as finished:
            return finished.value


def record_view(tables: Iterable[ArrayLike], dropped: Iterable[int] = (), **settings: Any) -> View:
    """Run a test with real masking, and return what a curious server has at the end."""
    counts = [np.asarray(table) for table in tables]
    seen: list[TotalRes] = []

    class Recording(FedChi2Strategy):
        def aggregate_fit(
            self,
            server_round: int,
            results: list[tuple[ClientProxy, FitRes]],
            failures: list[tuple[ClientProxy, FitRes] | BaseException],
        ) -> tuple[Parameters | None, dict[str, Scalar]]:
            seen.extend(res for _, res in results[:1] if isinstance(res, TotalRes))
            return super().aggregate_fit(server_round, results, failures)

    clients = [FedChi2Client(partial(np.asarray, table)) for table in counts]
    options: Mapping[str, Any] = {"shape": counts[0].shape, **settings}
    result = run_clients(clients, leaving_at_last_upload(dropped), options, Recording)
    request, total = seen[-1].request, seen[-1].total
    if isinstance(request, StableSketch):
        return View(result, request.encodings(total)[0])
    values = total.plain if isinstance(request, Cells) else wide.to_integers(total.sealed)
    return View(result, values.astype(np.float64))


def add_mask(values: NDArray[np.uint64], key: bytes) -> None:
    """Add to `values`, in place, the mask that a 32-byte key expands to."""
    apply_masks(Vectors(values, wide.zeros(0)), [key])
