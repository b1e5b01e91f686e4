"""Hooks for experiments. They offer no privacy, and no analysis falls back to them.

`run_unmasked` skips the cryptography, for simulations that repeat a study thousands of times.
`record_view` keeps what the server saw, for attempts to reconstruct the data from it. The other
names are parts of the package that the experiments in `simulations` use on their own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext
from cryptography.hazmat.primitives.ciphers.algorithms import AES
from cryptography.hazmat.primitives.ciphers.modes import CTR
from flwr.common import FitRes, Parameters, Scalar
from flwr.server.client_proxy import ClientProxy
from numpy.typing import ArrayLike, NDArray
from typing_extensions import override

from fedchi2_flwr.engine.finishing import finished
from fedchi2_flwr.engine.plain import plain_total
from fedchi2_flwr.engine.runner import Runner
from fedchi2_flwr.engine.study import Study, study_from
from fedchi2_flwr.flower.in_process import leaving_at_last_upload, run_sources
from fedchi2_flwr.flower.processes import offline_flower
from fedchi2_flwr.flower.strategy import FedChi2Strategy, TotalRes
from fedchi2_flwr.releases.rounds import Round, Total
from fedchi2_flwr.releases.summands.cells import PooledCounts
from fedchi2_flwr.releases.summands.stable_projection import ProjectionValues
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.calculator.plain_run import PlainCalculator
from fedchi2_flwr.secagg.paillier import PrivateKey as PaillierKey
from fedchi2_flwr.secagg.primitives import keystream, mask_stream
from fedchi2_flwr.secagg.vectors import Vectors, apply_masks
from fedchi2_flwr.site.counting import ArraySource
from fedchi2_flwr.stats.sketch import sketch
from fedchi2_flwr.stats.stable import matrix as paper_matrix
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.question import CompleteRecords, Question, Table
from fedchi2_flwr.study.raw_settings import RawSettings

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


def run_unmasked(arrays: Iterable[Any], dropped: Iterable[int] = (), **settings: Any) -> Any:
    """Run a study over a plain sum: the same encodings and inference, without masks or keepers.

    `arrays` has each site's counts. For a Table 1 under epsilon, it has each site's records as a
    dict of arrays: of numbers, or of the positions of declared levels, with NaN where missing.
    The sites at the positions `dropped` miss the last round.
    """
    study, sources = _study_of(arrays, settings)
    lost = set(dropped)
    finishers = [source for client, source in enumerate(sources) if client not in lost]

    calculator = PlainCalculator()

    def add_up(current: Round) -> Total:
        return plain_total(current, finishers if current.is_past_preludes else sources, calculator)

    quorum = study.common.participation.quorum(len(sources))
    result = Runner(study.simulated(), quorum).run(add_up)
    return finished(result, study)


def record_view(tables: Iterable[ArrayLike], dropped: Iterable[int] = (), **settings: Any) -> View:
    """Run a test with real masking, and return what a curious server has at the end."""
    progress = settings.pop("progress", None)
    study, sources = _study_of(tables, settings)
    seen: list[TotalRes] = []

    class Recording(FedChi2Strategy):
        """Keeps the total of each round on its way to the strategy."""

        @override
        def aggregate_fit(
            self,
            server_round: int,
            results: list[tuple[ClientProxy, FitRes]],
            failures: list[tuple[ClientProxy, FitRes] | BaseException],
        ) -> tuple[Parameters | None, dict[str, Scalar]]:
            if results:
                _, first = results[0]
                if isinstance(first, TotalRes):
                    seen.append(first)
            return super().aggregate_fit(server_round, results, failures)

    result = run_sources(study, sources, leaving_at_last_upload(dropped), progress, Recording)
    last = seen[-1]
    opened = last.round.split(last.total)[0]
    if opened.holds(ProjectionValues):
        return View(result, opened.values(ProjectionValues)[0].sketches[0])
    values = opened.plain if opened.holds(PooledCounts) else wide.to_integers(opened.sealed)
    return View(result, values.astype(np.float64))


def add_mask(
    values: NDArray[np.uint64], key: bytes, aes: bool = False, *, as_in_sum: bool = False
) -> None:
    """Add to `values`, in place, the mask that a 32-byte key expands to.

    It is ChaCha20's keystream or, with `aes`, that of AES-128 in counter mode. Those never change.
    With `as_in_sum` it is the secure sum's own mask, which can change with the protocol.
    """
    stream = _aes_128_stream if aes else keystream
    apply_masks(Vectors(values, wide.zeros(0)), [key], (), mask_stream if as_in_sum else stream)


def _aes_128_stream(key: bytes) -> CipherContext:
    return Cipher(AES(key[:16]), CTR(key[16:])).encryptor()


class _CodedRecords(ArraySource):
    """Records that need no reading, which would take most of a simulated run's time."""

    def __init__(self, columns: Mapping[str, Reals]) -> None:
        self._columns = columns

    @override
    def tables(self, question: Question, tables: Sequence[Table]) -> list[object]:
        counted: list[object] = []
        for table in tables:
            records = self.complete(question, table)
            only_level = np.zeros_like(records.weights)
            cell = [
                only_level if question.variables[axis].numeric else records.values[axis]
                for axis in table
            ]
            counts = np.zeros(question.shape_of(table), np.int64)
            np.add.at(counts, tuple(cell), 1)
            counted.append(counts)
        return counted

    @override
    def complete(self, question: Question, places: Sequence[int]) -> CompleteRecords:
        columns = np.array([self._columns[question.variables[place].name] for place in places])
        is_complete = ~np.isnan(columns).any(axis=0)
        values = {
            place: column if question.variables[place].numeric else column.astype(np.int64)
            for place, column in zip(places, columns[:, is_complete], strict=True)
        }
        weights = np.ones(is_complete.sum(), np.int64)
        return CompleteRecords(values, weights, int((~is_complete).sum()), is_complete)


def _study_of(
    arrays: Iterable[Any], settings: Mapping[str, Any]
) -> tuple[Study, list[ArraySource]]:
    sites = list(arrays)
    keywords = dict(settings)
    path = keywords.pop("study", None)
    if isinstance(sites[0], Mapping):
        return study_from(RawSettings(path, keywords)), list(map(_CodedRecords, sites))
    counts = [np.asarray(array) for array in sites]
    given = RawSettings(path, {"shape": counts[0].shape, **keywords})
    return study_from(given), [ArraySource(partial(np.asarray, array)) for array in counts]
