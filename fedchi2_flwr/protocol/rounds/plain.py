"""A round without masks or keepers, for experiments and for a site's offline rehearsal."""

from collections.abc import Sequence

import numpy as np

from fedchi2_flwr.protocol.question import Source
from fedchi2_flwr.protocol.rounds.base import Request, Total
from fedchi2_flwr.secagg import sealing, wide
from fedchi2_flwr.secagg.vectors import Vectors


def plain_total(request: Request, sources: Sequence[Source]) -> Total:
    vectors = Vectors.zeros(request.layout())
    for source in sources:
        vectors.add(request.contribute(source))
    plain, squares = vectors.plain.view(np.int64), np.empty(0, object)
    if vectors.layout.sealed:
        values = vectors.sealed
        squares = wide.to_integers(sealing.weighted_product(request.form(plain), values, values))
    return Total(plain, vectors.sealed, squares, len(sources), keepers=0)
