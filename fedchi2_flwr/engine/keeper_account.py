"""What a result says about who kept its seal under stock Flower, and how they were chosen.

A sum that is repeated has new keepers. Those of the first attempt may have seen its totals too, so
the result names them all.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.results.kinds import AnalysisResult
from fedchi2_flwr.secagg.duties import KeeperDraw
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.text import joined

# A draw among all clients stays below this, with the default share of colluders.
_USUAL_CHANCE = 0.05

_FEW_WILLING = Template(
    "few-willing-keepers",
    "The keepers were drawn {times} among as few as {willing:,} of the {started:,} nodes, those "
    "that were there and willing. If {colluders:,} nodes collude, as `colluding` allows, and all "
    "were among them, the chance that two were drawn together is {chance:.1%}. Two keepers can "
    "learn the pooled counts. Name `keepers` whom you trust, or make more nodes willing.",
    exposure=True,
)


def with_keepers(
    result: AnalysisResult, draws: Sequence[KeeperDraw], quorum: Quorum
) -> AnalysisResult:
    """Return the result with its keepers named, and a warning if too few nodes were willing."""
    if not draws:
        return result
    random_draws = [draw for draw in draws if not draw.is_named]
    named = replace(
        result,
        keepers=tuple(sorted({keeper for draw in draws for keeper in draw.keepers})),
        willing_keepers=min((draw.willing for draw in random_draws), default=None),
        disclosure=f"{result.disclosure}\n{_who_kept(draws)}",
    )
    return named.with_notices(_about_collusion(random_draws, quorum))


def _who_kept(draws: Sequence[KeeperDraw]) -> str:
    *earlier, last = draws
    sentences = [f"The keepers were {_described(last)}."]
    for draw in earlier:
        sentences.append(
            f"In an earlier sum, which was unmasked too, they were {_described(draw)}."
        )
    return " ".join(sentences)


def _described(draw: KeeperDraw) -> str:
    nodes = f"nodes {joined(map(str, draw.keepers))}"
    if draw.is_named:
        return f"{nodes}, as the analyst chose"
    return f"{nodes}, drawn from {draw.willing:,} willing nodes"


def _about_collusion(draws: Sequence[KeeperDraw], quorum: Quorum) -> list[Notice]:
    """Warn if declining, dropouts or repeats made the draws riskier than the manual says."""
    willing = min((draw.willing for draw in draws), default=quorum.started)
    if willing == quorum.started and len(draws) < 2:
        return []
    chance = 1 - math.prod(1 - draw.chance_of_two(quorum.colluders) for draw in draws)
    if chance <= _USUAL_CHANCE:
        return []
    warning = _FEW_WILLING(
        times="once" if len(draws) == 1 else f"{len(draws)} times",
        willing=willing,
        started=quorum.started,
        colluders=quorum.colluders,
        chance=chance,
    )
    return [warning]
