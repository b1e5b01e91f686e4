"""One record moves a noisy Table 1 no further than its noise is sized for."""

import math
from unittest import mock

import numpy as np
import pytest

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.reading.reader import read_at_site
from fedchi2_flwr.releases.protections.noisy import noisy_counts
from fedchi2_flwr.releases.protections.noisy.budget import gaussian_sigma
from fedchi2_flwr.releases.rounds import Request, Round
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.site.counting import RecordSource
from fedchi2_flwr.stats.range_terms import TO_MOMENTS, UNIT, terms
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.raw_settings import RawSettings

VARIABLES = {
    "arm": ["a", "b", "c"],
    "sex": ["F", "M"],
    "clipped": {"range": [-3, 7.1], "outside": "clip"},
    "dropped": {"range": [0, 1e15], "outside": "missing"},
    "ratio": {"formula": "clipped / dropped", "range": [0, 1e-9], "outside": "clip"},
    "band": {"formula": "clipped", "edges": [2]},
}
COLUMNS = ["sex", "clipped", "dropped", "ratio", "band"]
CELLS = [
    *("", "NA", "F", "m", "Total", "é" * 200, "<5", ">1e308", "5+", "nan", "inf", "-inf", "1e999"),
    *("-3", "7.1", "2.05", "0", "-0", "1e-320", "1e15", "1e16", "999", "-999", "9" * 400, "1,234"),
]


def test_no_place_on_the_grid_is_longer_than_one_count():
    places = np.arange(UNIT + 1)
    found = terms(places.astype(float), 0, UNIT)
    assert np.square(found).sum(axis=0).max() == UNIT**2
    t = 2 * places / UNIT - 1
    # `noisy_estimates` allows for this much rounding.
    assert np.abs(TO_MOMENTS @ found / UNIT - [t**0, t, t**2]).max() < 4 / UNIT


def upload(rows, **settings):
    """Return a site's whole upload without its noise, and the deviation that was asked for."""
    study = {"analysis": "table1", "y": "arm", "columns": COLUMNS, "variables": VARIABLES}
    plan = study_from(RawSettings(None, study | {"epsilon": 1} | settings)).planned().plan
    columns = dict(zip(["arm", *COLUMNS[:3]], map(list, zip(*rows, strict=True)), strict=True))
    reading = Reading(decimal=".")
    source = RecordSource(lambda wanted: read_at_site(columns, reading, wanted, None))
    current = Round(plan, Quorum(started=4, fewest=3, colluders=1), Request())
    with mock.patch.object(noisy_counts, "with_noise", side_effect=lambda x, _: x) as noise:
        values = current.contribute(source).plain.view(np.int64)
    noise.assert_called_once()
    return values, noise.call_args.args[1]


@pytest.mark.parametrize("where", [[], ["clipped > -3 or sex == F"]])
def test_no_record_moves_the_upload_further_than_the_noise_allows(where):
    others = [("a", "F", "1.5", "2"), ("b", "M", "", "3"), ("b", "", "4", "")] * 8
    before, deviation = upload(others, where=where)
    # Of three finishers one may collude, so two shares must be enough.
    allowed = deviation * math.sqrt(2) / gaussian_sigma(1, 1e-6)
    added = [("c", cell, cell, cell) for cell in CELLS]
    added += [(arm, "F", "7.1", "1e-300") for arm in ("a", "", "undeclared")]
    moves = [np.linalg.norm(upload([*others, row], where=where)[0] - before) for row in added]
    assert max(moves) == pytest.approx(allowed, rel=1e-12)
    assert moves[-2:] == [0, 0]


def test_two_tables_1_share_the_budget():
    rows = [("a", "F", "1", "2")]
    _, of_five = upload(rows)
    analyses = [{"columns": COLUMNS}, {"y": "sex", "columns": ["clipped", "arm"]}]
    study = {"analyses": [{"analysis": "table1", "y": "arm"} | own for own in analyses]}
    study |= {"variables": VARIABLES, "epsilon": 1}
    plan = study_from(RawSettings(None, study)).planned().plan
    current = Round(plan, Quorum(started=4, fewest=3, colluders=1), Request())
    columns = dict(zip(["arm", *COLUMNS[:3]], map(list, zip(*rows, strict=True)), strict=True))
    source = RecordSource(lambda wanted: read_at_site(columns, Reading(), wanted, None))
    with mock.patch.object(noisy_counts, "with_noise", side_effect=lambda x, _: x) as noise:
        current.contribute(source)
    assert len(current.budgets) == 1
    assert noise.call_args.args[1] == pytest.approx(of_five * math.sqrt(7 / 5))
