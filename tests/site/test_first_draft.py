import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

from fedchi2_flwr import run_study


def test_a_draft_lists_levels_codes_and_numeric_columns_and_runs(cli):
    rng, size = np.random.default_rng(0), 300
    frame = pd.DataFrame(
        {
            "patient": [f"P{number:05}" for number in range(size)],
            "row": range(size),
            "sex": rng.choice(["Female", "Male", "?"], size),
            'the "grade"\n': rng.choice([1, 2, 3, -77], size),
            "age": [-99, -99, *rng.integers(20, 80, size - 2)],
            "ward": ["Ms Rare's room", *rng.choice(["north", "south", "south."], size - 1)],
        }
    )
    frame.to_csv("site.csv", index=False)
    assert cli("check", "site.csv", "--draft", "study.toml").returncode == 0
    text = Path("study.toml").read_text()
    variables = tomllib.loads(text)["variables"]
    assert variables.pop("age").keys() == {"edges", "missing"}
    assert variables == {
        "sex": {"levels": ["Female", "Male"], "missing": ["?"]},
        'the "grade"': {"levels": ["1", "2", "3"], "missing": ["-77"]},
        "ward": {"levels": ["north", "south"], "aliases": {"south.": "south"}, "other": "other"},
    }
    assert "Rare" not in text
    assert "P000" not in text
    result = run_study(["site.csv"] * 3, "study.toml", x="age", y="sex")
    assert result.n == 3 * ((frame["age"] > 0) & (frame["sex"] != "?")).sum()
    assert "exists" in cli("check", "site.csv", "--draft", "study.toml").stderr
    assert Path("study.toml").read_text() == text
