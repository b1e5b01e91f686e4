"""Write `recorded`. Run it only on the package as it was at commit 0fb717d.

python -m tests.release_0_1.record
"""

import html
import json
import re
import shutil
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

from fedchi2_flwr import FedChi2Error, result_from_json
from tests.release_0_1 import cases, deployment, keywords, surface, workspace
from tests.release_0_1.workspace import RECORDED, output_of


@contextmanager
def fresh_inputs():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        workspace.fill()
        yield


def write(name, entries):
    """One entry on a line, with floats cut to the digits that any comparison needs."""
    short = json.loads(json.dumps(entries), parse_float=lambda text: float(f"{float(text):.10g}"))
    lines = (
        f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'), ensure_ascii=False)}"
        for key, value in short.items()
    )
    (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def alone(function, *arguments):
    with fresh_inputs():
        return function(*arguments)


def accepted(taker, settings):
    names = []
    for name, value in settings.items():
        try:
            taker(**{name: value})
        except (FedChi2Error, TypeError):
            continue
        names.append(name)
    return names


def accepted_keywords(taker):
    return {
        "defaults": accepted(taker, keywords.DEFAULTS),
        "values": accepted(taker, keywords.VALUES),
    }


def store_result(name, line):
    """Keep the file as the command wrote it, and return how the release showed it."""
    output_of(f"{line} --output result.json --report page.html")
    stored = Path(shutil.copy("result.json", RECORDED / "results" / f"{name}.json"))
    page = Path("page.html").read_text(encoding="utf-8")
    title, conclusion = re.search(r'<h1>(.*?)</h1><p class="conclusion">(.*?)</p>', page).groups()
    return {
        "lines": str(result_from_json(stored.read_bytes())).splitlines(),
        "title": html.unescape(title),
        "conclusion": html.unescape(conclusion),
    }


def main():
    (RECORDED / "results").mkdir(parents=True, exist_ok=True)
    for group, named in cases.CASES.items():
        write(group, {name: alone(case.run) for name, case in named.items()})
    write("spreadsheets", {n: alone(cases.spreadsheet, c) for n, c in cases.SPREADSHEETS.items()})
    write("options", surface.commands())
    write("flower_app", surface.flower_app())
    write("signatures", surface.signatures())
    write("keywords", {name: accepted_keywords(taker) for name, taker in keywords.TAKERS.items()})
    with fresh_inputs():
        write("shown", {n: store_result(n, line) for n, line in cases.STORED_RESULTS.items()})
        shutil.copyfile("ledger.jsonl", RECORDED / "ledger.jsonl")
        write("next_decision", cases.command(cases.NEXT_IN_LEDGER)()["online"])
        deployment.log_every_event()
        shutil.copyfile("log0.jsonl", RECORDED / "site-log.jsonl")


if __name__ == "__main__":
    main()
