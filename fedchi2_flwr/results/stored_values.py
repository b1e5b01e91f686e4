"""A finding's values in files, where JSON has no NaN and a spreadsheet no nesting."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.stats.effects import Effect, Homogeneity

_NAN_IF_WITHHELD = {"statistic", "pvalue", "tested"}


def with_nan_restored(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored test with NaN where a withheld number was written as null."""
    if stored.get("pvalue_method") != "withheld":
        return stored
    return stored | dict.fromkeys(stored.keys() & _NAN_IF_WITHHELD, math.nan)


def finite_or_none(value: float | None) -> float | None:
    """Return a number for a spreadsheet, in which one that is withheld is an empty cell."""
    return value if value is not None and math.isfinite(value) else None


def effect_columns(effects: Sequence[Effect]) -> SheetRow:
    """Spread the effects of one level over columns, three for each measure."""
    row: SheetRow = {}
    for effect in effects:
        row |= {
            "level": effect.level,
            "reference": effect.reference,
            "outcome": effect.outcome,
            effect.measure: effect.estimate,
            f"{effect.measure}_low": effect.low,
            f"{effect.measure}_high": effect.high,
        }
    return row


def effects_in_one_row(effects: Sequence[Effect]) -> SheetRow:
    """Spread the effects over columns or, if they are of several levels, give them as JSON."""
    if len({effect.level for effect in effects}) > 1:
        return {"effects": json.dumps(list(map(asdict, effects)), ensure_ascii=False)}
    return effect_columns(effects)


def homogeneity_columns(test: Homogeneity | None) -> SheetRow:
    """Spread Breslow and Day's test over columns, if it was made."""
    if test is None:
        return {}
    return {
        "homogeneity_statistic": test.statistic,
        "homogeneity_pvalue": test.pvalue,
        "homogeneity_dof": test.dof,
    }
