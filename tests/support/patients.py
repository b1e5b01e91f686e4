"""Made-up patients at several sites, as DataFrames."""

import numpy as np
import pandas as pd


def patients(seed=0, size=900, arms="AB", outcomes=("no", "yes"), sites=4):
    rng = np.random.default_rng(seed)
    age, arm = rng.integers(20, 90, size), rng.integers(len(arms), size=size)
    shift = (rng.random(size) < 0.2 * (arm == 1) + 0.2 * (age > 60)).astype(int)
    outcome = np.minimum(rng.integers(len(outcomes), size=size) + shift, len(outcomes) - 1)
    return pd.DataFrame(
        {
            "site": rng.integers(sites, size=size),
            "arm": np.array(list(arms))[arm],
            "died": np.array(outcomes)[outcome],
            "age": age,
            "sex": rng.choice(["f", "m"], size),
            "ward": rng.choice(["east", "north", "west"], size, p=[0.5, 0.3, 0.2]),
            "bmi": np.where(rng.random(size) < 0.1, np.nan, rng.normal(25 + arm, 3 + arm).round(2)),
        }
    )


def by_site(frame):
    return [part.drop(columns="site") for _, part in frame.groupby("site")]


def as_files(frame):
    return [part.to_csv(index=False) for part in by_site(frame)]


def strata_of(frame, by, x="arm", y="died"):
    """Return one table for each stratum, all with every level."""
    counts = frame.groupby([*by, x, y]).size().unstack([x, y], fill_value=0)
    every = pd.MultiIndex.from_product([sorted(frame[name].unique()) for name in (x, y)])
    return counts.reindex(columns=every, fill_value=0).to_numpy().reshape(-1, *every.levshape)


def heart(folder):
    files = sorted((folder / "heart_disease").glob("*.csv"))
    frames = [pd.read_csv(f, na_values="?").assign(site=i) for i, f in enumerate(files)]
    pooled = pd.concat(frames, ignore_index=True)
    return files, pooled.assign(num=pooled["num"] > 0, chol=pooled["chol"].replace(0, np.nan))
