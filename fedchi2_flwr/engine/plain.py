"""A round without masks or keepers, for experiments and as the tests' reference."""

from collections.abc import Sequence

import numpy as np

from fedchi2_flwr.releases.rounds import Round, Total
from fedchi2_flwr.secagg import sealing, wide
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.study.question import Source


def plain_total(current: Round, sources: Sequence[Source]) -> Total:
    vectors = Vectors.zeros(current.layout)
    for source in sources:
        vectors.add(current.contribute(source))
    plain, values = vectors.plain.view(np.int64), vectors.sealed
    squares = [
        wide.to_integers(sealing.weighted_products([form], values, values))
        for form in current.forms(plain)
    ]
    return Total(plain, values, squares, len(sources), keepers=0)
