"""The search for equations, on one site's records: what it finds, and what it takes for chance."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.reading.reader import read_at_site
from fedchi2_flwr.site import audit
from fedchi2_flwr.site.counted_records import counted_tables, wanted_by_all
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.raw_settings import RawSettings

SHARES = {"a": 0.5, "b": 0.3, "c": 0.1, "d": 0.05, "e": 0.02, "f": 0.02, "g": 0.01}


def independent(size, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({name: random.random(size) < p for name, p in SHARES.items()}).astype(int)
    frame["died"] = random.integers(2, size=size)
    frame["age"] = random.integers(20, 90, size)
    frame["visits"] = random.poisson(0.5, size)
    return frame


def tied_columns(frame):
    columns = [name for name in frame if name != "died"]
    study = {"analysis": "table1", "y": "died", "columns": columns, "min_cell": 5}
    study["numeric"] = [name for name in columns if name not in SHARES]
    study["variables"] = {name: [0, 1] for name in (*SHARES, "died")}
    plan = study_from(RawSettings(None, study)).planned().plan
    tables = counted_tables(plan, read_at_site(frame, Reading(), wanted_by_all([plan]), None))
    return {found.hiding.rows.name for found in audit.undoings(tables, tables)}


@pytest.mark.parametrize("size", [30, 100, 1000])
def test_independent_columns_have_no_equation(size):
    assert not any(tied_columns(independent(size, seed)) for seed in range(10))


def test_two_rare_conditions_in_one_patient_are_chance():
    frame = independent(200, 0)
    frame["f"] = frame["g"] = (frame.index == 7).astype(int)
    assert not tied_columns(frame)


def test_a_part_that_only_one_record_outside_the_sample_has():
    frame = independent(20_000, 0)
    frame["g"] = (frame.index == 7).astype(int)
    frame["score"] = 0.1 * frame.age + 2 * frame.a - 3 * frame.g + 1e4
    assert tied_columns(frame) == {"score", "age", "a", "g"}


def test_an_equation_that_only_the_sample_has():
    frame = independent(20_000, 0)
    frame["score"] = frame.age + frame.a + frame.index.isin(range(1, 14))
    frame.loc[1:13, "died"] = np.arange(13) % 2
    assert not tied_columns(frame)


@pytest.mark.parametrize("size", [100, 1000], ids=["too few records", "too many columns"])
def test_neighbouring_columns_of_a_wide_study(size):
    numbers = np.random.default_rng(0).integers(100, size=(size, 300))
    frame = independent(size, 0).join(pd.DataFrame(numbers).add_prefix("x"))
    frame["total"] = frame.x297 + frame.x299
    assert tied_columns(frame) == {"total", "x297", "x299"}
