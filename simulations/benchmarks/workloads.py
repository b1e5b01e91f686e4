"""Work that both this code and the first release can do. Prints what one of them took.

`baseline.py` runs this file as a script, once with each version on the path.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedchi2_flwr import FedChi2Selector, chi2_contingency, result_from_json, run_study


def wide(folder: Path) -> Any:
    return run_study(sorted(folder.glob("site*.csv")), analysis="screen", y="y")


def adult(folder: Path) -> Any:
    """Only the command line deals one file out to several sites."""
    (command,), output = entry_points(group="console_scripts", name="fedchi2"), folder / "out.json"
    sys.argv = ["fedchi2", "screen", str(folder / "adult.csv.gz"), "--clients", "5", "--seed", "1"]
    sys.argv += ["--output", str(output)]
    with suppress(SystemExit), redirect_stdout(sys.stderr):
        command.load()()
    text = output.read_text("utf-8")
    output.unlink()
    return result_from_json(text)


def reuters(folder: Path) -> Any:
    X, y = sparse.load_npz(folder / "X.npz"), np.load(folder / "y.npy")
    return FedChi2Selector(k=X.shape[1] // 4).fit(X, y, np.arange(len(y)) % 100).result_


def clients(folder: Path) -> Any:
    """The keepers stay, so that no run has to repeat a round."""
    tables = np.load(folder / "tables.npy")
    dropped = range(5, 5 + len(tables) // 5)
    return chi2_contingency(
        tables, "sketch", pvalue="asymptotic", dropped=dropped, keepers=range(5)
    )


WORK: dict[str, Callable[[Path], Any]] = {f.__name__: f for f in (wide, adult, reuters, clients)}

if __name__ == "__main__":
    # This loads the modules that both versions import only on first use.
    run_study([{"x": [0, 1] * 3, "y": [0, 0, 1] * 2}] * 3, analysis="screen", y="y")
    start = time.process_time()
    result = WORK[sys.argv[1]](Path(sys.argv[2]))
    megabytes = (result.bytes_up + result.bytes_down) / result.clients_started / 1e6
    print(json.dumps({"CPU s": time.process_time() - start, "MB a client": megabytes}))
