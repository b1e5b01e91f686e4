"""Rounds under differential privacy. All that the server sees carries the clients' noise."""

import math
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from fedchi2_flwr.protocol.noise import NARROWEST_SHARE, Privacy, with_noise
from fedchi2_flwr.protocol.question import Source, checked_tables
from fedchi2_flwr.protocol.rounds.base import Request, Total, flat_marginals, marginals_size
from fedchi2_flwr.protocol.rounds.encodings import StableSketch
from fedchi2_flwr.secagg.fixedpoint import check_integer_bound, encode_integers
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats import stable
from fedchi2_flwr.stats.tables import Counts, Reals

# No draw will ever be this many standard deviations from zero.
_TAIL = 40
_GRID_BITS, _MATRIX_BITS = 14, 10


class _NoisyCounts(Request, frozen=True, kw_only=True):
    # How many of a table's values one record changes, each by one.
    touched: ClassVar[int]

    privacy: Privacy

    @property
    def budget(self) -> Privacy:
        return self.privacy

    def contribute(self, source: Source) -> Vectors:
        counts, scale = self._counts(source), self._scale
        room = 2**62 // self.privacy.clients - math.ceil(_TAIL * self._share * scale)
        scaled = encode_integers(counts, len(counts), room // scale) * scale
        return Vectors.of(with_noise(scaled, self._share * scale))

    def values(self, total: Total) -> Reals:
        return total.plain / self._scale

    def variance(self, total: Total) -> float:
        """Every finisher adds a share, so there is more noise than privacy alone needs."""
        return total.clients * self._share**2

    def _counts(self, source: Source) -> Counts:
        raise NotImplementedError

    @property
    def _share(self) -> float:
        return self.privacy.share(math.sqrt(self.touched * self.question.tables))

    @property
    def _scale(self) -> int:
        return math.ceil(NARROWEST_SHARE / self._share)


class NoisyCells(_NoisyCounts, frozen=True):
    touched: ClassVar[int] = 1

    @property
    def method(self) -> str:
        return "table"

    @property
    def reveals(self) -> tuple[str, ...]:
        return ("the pooled counts with noise added",)

    def layout(self) -> Layout:
        return Layout(self.question.cells)

    def _counts(self, source: Source) -> Counts:
        return np.concatenate(checked_tables(source, self.question), axis=None)


class NoisyMarginals(_NoisyCounts, frozen=True):
    final: ClassVar[bool] = False
    touched: ClassVar[int] = 2

    @property
    def method(self) -> str:
        return "paper"

    @property
    def reveals(self) -> tuple[str, ...]:
        return ("the pooled marginals with noise added",)

    def layout(self) -> Layout:
        return Layout(marginals_size(self.question))

    def _counts(self, source: Source) -> Counts:
        return flat_marginals(checked_tables(source, self.question))


class NoisyStableSketch(StableSketch, frozen=True, kw_only=True):
    """Appendix E of the paper: clip u_i, add Gaussian noise to it, and then encode.

    P and u are put on grids. The upload is then exactly linear in the noisy u, so the sum is a
    function of the pooled noisy vector, and no client's rounding shows in it.
    """

    privacy: Privacy
    clip: Annotated[float, Meta(ge=1e-6, le=1e9)]

    @property
    def budget(self) -> Privacy:
        return self.privacy

    @property
    def reveals(self) -> tuple[str, ...]:
        return ("the pooled sketch with noise added",)

    def contribute(self, source: Source) -> Vectors:
        tables = (table for stack in checked_tables(source, self.question) for table in stack)
        unit, parts = self._unit, []
        for table, (rows, columns) in zip(tables, self.table_marginals(), strict=True):
            largest = stable.LARGEST_ENTRY * 2 ** (_GRID_BITS + _MATRIX_BITS) * (_TAIL + 2)
            check_integer_bound(math.ceil(largest) * table.size, self.privacy.clients)
            u = stable.local_vector(
                table, np.maximum(rows, 1), np.maximum(columns, 1), self.clients
            )
            u *= self.clip / max(float(np.linalg.norm(u)), self.clip)
            # Rounding towards zero keeps the norm within the clip.
            width = max(self._share / unit, NARROWEST_SHARE)
            noisy = with_noise(np.trunc(u / unit).astype(np.int64), width)
            parts.append(stable.encode_integers(noisy, self.size, self.seed, _MATRIX_BITS))
        return Vectors.of(np.concatenate(parts))

    def encodings(self, total: Total) -> list[Reals]:
        return list(total.plain.reshape(-1, self.size) * (self._unit / 2**_MATRIX_BITS))

    @property
    def _share(self) -> float:
        """The appendix's deviation, or the one that OpenDP requires where that is larger."""
        privacy = self.privacy
        printed = math.sqrt(2 * math.log(1.25 / privacy.delta) / privacy.honest)
        printed *= self.clip * self.size / privacy.epsilon
        return max(printed, privacy.share(2 * self.clip * math.sqrt(self.question.tables)))

    @property
    def _unit(self) -> float:
        return math.ldexp(max(self.clip, self._share), -_GRID_BITS)
