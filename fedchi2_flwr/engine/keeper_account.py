"""What a result says about who kept its seal under stock Flower, and how they were chosen.

A sum that is repeated has new keepers. Those of the first attempt may have seen its totals too, so
the result names them all.
"""

from collections.abc import Sequence
from dataclasses import replace

from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.results.kinds import AnalysisResult
from fedchi2_flwr.secagg.duties import KeeperDraw
from fedchi2_flwr.text import joined

# A draw among all clients stays below this, with the default share of colluders.
_USUAL_CHANCE = 0.05

_FEW_WILLING = Template(
    "few-willing-keepers",
    "Only {willing:,} of {present:,} nodes were willing to be keepers. If {colluders:,} nodes "
    "collude, as `colluding` allows, and all of them are willing, the chance that two were drawn "
    "is {chance:.1%}. Two keepers can learn the pooled counts. Name `keepers` whom you trust, or "
    "make more nodes willing.",
    exposure=True,
)


def with_keepers(
    result: AnalysisResult, draws: Sequence[KeeperDraw], colluders: int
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
    return named.with_notices(_about_collusion(random_draws, colluders))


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


def _about_collusion(draws: Sequence[KeeperDraw], colluders: int) -> list[Notice]:
    """Warn of the riskiest draw, if nodes that declined made it riskier than the manual says."""
    narrowed = [draw for draw in draws if draw.willing < draw.present]
    if not narrowed:
        return []
    worst = max(narrowed, key=lambda draw: draw.chance_of_two(colluders))
    chance = worst.chance_of_two(colluders)
    if chance <= _USUAL_CHANCE:
        return []
    return [
        _FEW_WILLING(
            willing=worst.willing, present=worst.present, colluders=colluders, chance=chance
        )
    ]
