"""Sites that freeze their data: their files, and their operators' commands on either protocol."""

import numpy as np
import pandas as pd

RULES = "min-cell = 5\nmethods = ['exact', 'table']\n"
LEVELS = {"sex": ["f", "m"], "hiv": ["no", "yes"], "died": ["no", "yes"]}
TABLE1 = {
    "analysis": "table1",
    "y": "died",
    "columns": ["sex", "hiv", "bmi"],
    "variables": LEVELS | {"bmi": {"numeric": True}},
    "min_cell": 5,
}
SEX_BY_DEATH = {
    "x": "sex",
    "y": "died",
    "variables": {name: LEVELS[name] for name in ("sex", "died")},
    "method": "table",
    "min_cell": 5,
}


def patients(count, seed):
    random = np.random.default_rng(seed)
    columns = {name: random.choice(levels, count) for name, levels in LEVELS.items()}
    return pd.DataFrame(columns | {"bmi": random.normal(27, 4, count).round(1)})


def as_csv(*frames):
    return pd.concat(frames).to_csv(index=False)


PATIENTS = [patients(60, seed) for seed in range(3)]
FILES = list(map(as_csv, PATIENTS))


def operate(cli, sites, command, *options, site=0):
    """Run `fedchi2 site COMMAND` for one site of a deployment. Its output is put on one line."""
    if sites.has_approvals:
        target = [sites.policy_path(site).parent]
    else:
        paths = {
            "data": sites.data_path(site),
            "policy": sites.policy_path(site),
            "log": sites.log_path(site),
        }
        target = ["--node-config", " ".join(f"{key}-path='{paths[key]}'" for key in paths)]
    finished = cli("site", command, *target, *options)
    return finished.returncode, " ".join((finished.stdout + finished.stderr).split())


def answer(result):
    """Return all that a result says, but for how and when its run went."""

    def of_the_answer(value):
        if isinstance(value, list):
            return list(map(of_the_answer, value))
        if isinstance(value, dict):
            return {key: of_the_answer(own) for key, own in value.items() if key not in of_the_run}
        return value

    of_the_run = {"bytes_up", "bytes_down", "date", "disclosure", "keepers"}
    return of_the_answer(result.to_dict())
