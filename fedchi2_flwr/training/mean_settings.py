"""What an app chooses about its secure means."""

import math
from dataclasses import dataclass
from typing import get_args

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.secagg import paillier
from fedchi2_flwr.study.settings import parse
from fedchi2_flwr.study.study_wide import Participation
from fedchi2_flwr.training.addressing import Aggregation
from fedchi2_flwr.training.orders import KEY_BITS_STEP, Favour

_LONGEST_TIMEOUT = 86_400  # seconds
_KEY_SIZES = range(paillier.MIN_KEY_BITS, paillier.MAX_KEY_BITS + 1, KEY_BITS_STEP)


@dataclass(frozen=True, kw_only=True)
class MeanSettings:
    """The arguments of `SecureAggregation`, which documents them. Bad ones fail at once."""

    aggregation: Aggregation
    favour: Favour | None
    bound: float
    key_bits: int
    max_dropout: float
    weight_bytes: int
    cohort_size: int

    def __post_init__(self) -> None:
        if self.favour is not None and self.favour not in get_args(Favour):
            raise InputError("favour must be 'homogeneous', 'heterogeneous' or None")
        if not 0 < self.bound < math.inf:
            raise InputError("bound must be positive and finite")
        if self.key_bits not in _KEY_SIZES:
            raise InputError("key_bits must be 2048, 3072 and so on, up to 8192")
        possible_bytes = (4, 8) if self.aggregation == "masked" else (8,)
        if self.weight_bytes not in possible_bytes:
            raise InputError("weight_bytes must be 8, or 4 with aggregation='masked'")
        is_cohort_size = isinstance(self.cohort_size, int) and self.cohort_size >= MIN_CLIENTS
        if self.cohort_size and not (is_cohort_size and self.is_secure):
            raise InputError(f"cohort_size must be at least {MIN_CLIENTS}, and needs a secure sum")
        if self.aggregation == "paillier":
            paillier.big_integers()  # raises if gmpy2 is missing
        self.participation(_LONGEST_TIMEOUT)  # raises if max_dropout is out of range

    @property
    def is_secure(self) -> bool:
        """Whether the updates are masked or encrypted, and not sent in clear."""
        return self.aggregation != "clear"

    def participation(self, timeout: float) -> Participation:
        """Return how many clients a sum may lose, and how long an exchange waits for them.

        Half a cohort must not be in a sum, so with cohorts a round loses nobody.
        """
        max_dropout = 0 if self.cohort_size else self.max_dropout
        settings = {"max_dropout": max_dropout, "timeout": min(timeout, _LONGEST_TIMEOUT)}
        return parse(Participation, settings)
