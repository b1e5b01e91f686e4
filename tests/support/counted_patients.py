"""Made-up patients whose columns have given counts in each arm."""

import numpy as np
import pandas as pd


def patients_with(tables, sites=3):
    """Each table is rows × arms: the missing values, and then the levels a, b, c and so on."""
    sizes = np.sum(next(iter(tables.values())), axis=0)
    frame = pd.DataFrame({"arm": np.repeat(list("ABCDEFGH"[: len(sizes)]), sizes)})
    for name, table in tables.items():
        labels = np.array([None, *levels_of(table)])
        frame[name] = np.concatenate([np.repeat(labels, arm) for arm in np.transpose(table)])
    return frame.assign(site=np.arange(len(frame)) % sites)


def levels_of(table):
    return list("abcdefghijklm"[: len(table) - 1])


def yang_dalton(p, q):
    """The standardised difference of two groups' shares, as they write it."""
    p, q = p[1:], q[1:]
    covariance = (np.diag(p) - np.outer(p, p) + np.diag(q) - np.outer(q, q)) / 2
    return np.sqrt((p - q) @ np.linalg.pinv(covariance) @ (p - q))
