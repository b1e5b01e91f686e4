"""A question to four sites whose logs hold 5,000 earlier ones, against the same with new logs.

The sites serve over TLS on loopback, under the policy that `site init` writes. Their long logs are
copies of what one real question left, either as it was or made into a different study each time.
The nodes keep running while the logs are swapped, and the three kinds of log take turns.
"""

import hashlib
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import msgspec
import psutil

from fedchi2_flwr.research import offline_flower
from simulations.benchmarks.deployment import Machine, start_federation
from simulations.common import Numbers, Options

Entry = dict[str, Any]

_LOG = "fedchi2-log.jsonl"
_APPROVALS = "approvals.jsonl"
# A varied study crosses one of so many other columns with the benchmark's outcome.
_OTHER_COLUMNS = 1000
# Prints the seconds of each question, and the CPU seconds that it cost the nodes with these ids.
_ANALYST = """
import json, sys, time
import psutil
from fedchi2_flwr import Federation

nodes = [psutil.Process(int(pid)) for pid in sys.argv[2:]]
def clocks():
    return time.perf_counter(), sum(sum(node.cpu_times()[:2]) for node in nodes) / len(nodes)

used = []
with Federation("hub") as federation:
    for _ in range(int(sys.argv[1])):
        before = clocks()
        federation.run("min-cell.toml")
        used.append([after - start for after, start in zip(clocks(), before)])
print(json.dumps(used))
"""


def run(options: Options) -> Numbers:
    """Return a question's time and its CPU time at a site, for each kind of log."""
    questions = options.size(5000, 50)
    used: dict[str, list[list[list[float]]]] = {"new": [], "repeated": [], "varied": []}
    with offline_flower() as (home, environment), Machine(home, environment) as machine:
        nodes = start_federation(machine)
        sites = [path.parent for path in home.glob(f"*/{_APPROVALS}")]
        for site in sites:
            (site / _LOG).unlink()
            (site / f"{_LOG}.end").unlink()
            with (site / "policy.toml").open("a") as policy:
                policy.write("min-cell = 5\n")
        _ask(machine, nodes, 1)
        files = {site: _files_of(site, questions) for site in sites}
        for _ in range(options.size(3, 1)):
            for kind, turns in used.items():
                for site in sites:
                    for name, text in files[site][kind].items():
                        (site / f"{name}.end").unlink(missing_ok=True)
                        (site / name).write_text(text, "utf-8")
                turns.append(_ask(machine, nodes, options.size(8, 2)))

    numbers: Numbers = {"earlier questions": questions}
    for kind, turns in used.items():
        # The first question after a swap has the nodes read the files, as they do when they start.
        later = [question for turn in turns for question in turn[1:]]
        numbers[kind] = {
            "log MB": len(files[sites[0]][kind][_LOG]) / 1e6,
            "seconds": statistics.median(seconds for seconds, _ in later),
            "site CPU s": statistics.mean(cpu for _, cpu in later),
            "site CPU s, first question": statistics.median(turn[0][1] for turn in turns),
        }
    return numbers


def _ask(machine: Machine, nodes: list[psutil.Process], times: int) -> list[list[float]]:
    printed = machine.do(sys.executable, "-c", _ANALYST, times, *(node.pid for node in nodes))
    return list(json.loads(printed.splitlines()[-1]))


def _files_of(site: Path, questions: int) -> dict[str, dict[str, str]]:
    """Return the text of the log and the approvals, for each kind of log."""
    one_question = (site / _LOG).read_text("utf-8")
    approvals = (site / _APPROVALS).read_text("utf-8")
    approval = json.loads(approvals.splitlines()[-1])
    if _digest(approval["terms"]) != approval["study"]:
        raise RuntimeError("the benchmark no longer writes approvals as a site does")

    repeated = []
    varied = []
    more_approvals = []
    for number in range(questions):
        fresh = hashlib.sha256(str(number).encode()).hexdigest()
        column = f"item{number % _OTHER_COLUMNS}"
        terms = approval["terms"].replace("smoking", column).replace("former", f"level{number}")
        study = _digest(terms)
        more_approvals.append(approval | {"study": study, "terms": terms})
        repeated += _with(one_question, nonce=fresh)
        varied += _with(
            one_question.replace("smoking", column), nonce=fresh, plan=fresh, study=study
        )
    return {
        "new": {_LOG: "", _APPROVALS: approvals},
        "repeated": {_LOG: _text(repeated), _APPROVALS: approvals},
        "varied": {_LOG: _text(varied), _APPROVALS: approvals + _text(more_approvals)},
    }


def _with(lines: str, **fields: str) -> list[Entry]:
    """Return the entries, with new values for those of these fields that each has."""
    entries = [json.loads(line) for line in lines.splitlines()]
    return [{key: fields.get(key, value) for key, value in entry.items()} for entry in entries]


def _text(entries: list[Entry]) -> str:
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def _digest(terms: str) -> str:
    """Return the hash that names a study, as docs/internals/wire-format.md defines it."""
    return hashlib.sha256(msgspec.msgpack.encode(json.loads(terms))).hexdigest()
