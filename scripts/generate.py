"""Write what follows from the settings' declarations: `make generated`.

That is the keywords' types, the run config's keys and the reference's tables. A test fails if any
of them is out of date.
"""

import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from fedchi2_flwr.analyses import ANALYSES
from fedchi2_flwr.engine.study import SETTINGS, Choice
from fedchi2_flwr.flower.run_config import APP_KEYS
from fedchi2_flwr.study.common import Common, Participation
from fedchi2_flwr.study.origin import Origin, Reading
from fedchi2_flwr.study.settings import Declared, Section, declared, without_constraints

ROOT = Path(__file__).parents[1]
EVERY_SETTING = SETTINGS | declared(Origin)

_KEYWORDS = '''"""The types of the public functions' keywords. `make generated` writes this file."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike
'''
_PROGRESS = {"progress": "Callable[[Any], None] | None"}
_SITES = {"site_column": "str | None"}
_STUDY_FILE = {"study": "str | PathLike[str] | None"}
_NAMED_BY_CHI2_CONTINGENCY = [
    "method",
    "encoding_size",
    "correction",
    "pvalue",
    "epsilon",
    "delta",
    "seed",
]
_FOR_RECORDS = [
    "x",
    "y",
    "columns",
    "text",
    "vocabulary",
    "variables",
    "missing",
    "drop_undeclared",
    "max_levels",
    "checks",
    "where",
    "strata",
    "numeric",
]


def generated() -> dict[Path, str]:
    pyproject, reference = ROOT / "pyproject.toml", ROOT / "docs" / "reference.md"
    keys = [*APP_KEYS, *(n for n, d in EVERY_SETTING.items() if d.setting.in_run_config)]
    config = "".join(f'{key.replace("_", "-")} = ""\n' for key in keys)
    return {
        ROOT / "fedchi2_flwr" / "keywords.py": _keywords(),
        pyproject: _between(pyproject, "[tool.flwr.app.config]\n", "\n[", config),
        reference: _between(reference, "<!-- generated -->\n", "\n<!-- end -->", _tables()),
    }


def _between(path: Path, start: str, end: str, text: str) -> str:
    pattern = f"(?<={re.escape(start)}).*?(?={re.escape(end)})"
    return re.sub(pattern, lambda _: text, path.read_text("utf-8"), count=1, flags=re.DOTALL)


def _keywords() -> str:
    def for_arrays(family: str, named: Iterable[str] = ()) -> dict[str, str]:
        kinds = [kind for kind in ANALYSES if kind.family == family]
        types = _types(declared(*kinds, Common))
        kept = types.keys() - {*named, *_FOR_RECORDS, "shape"}
        return {name: types[name] for name in types if name in kept} | _STUDY_FILE | _PROGRESS

    classes = {
        "Participation": _types(declared(Participation)),
        "Reading": _types(declared(Reading)),
        "Strategy": _types(SETTINGS),
        "Record(ReadingKeywords": _types(declared(*ANALYSES, Common)) | _PROGRESS | _SITES,
        "Study(RecordKeywords": _types(declared(Choice)),
        "Contingency": for_arrays("test", _NAMED_BY_CHI2_CONTINGENCY),
        "Fit": for_arrays("fit", ["expected"]),
        "Compare": for_arrays("heterogeneity"),
        "Screen": for_arrays("screen"),
    }
    text = _KEYWORDS
    for heading, fields in classes.items():
        name, _, bases = heading.partition("(")
        text += f"\n\nclass {name}Keywords({bases or 'TypedDict'}, total=False):\n"
        text += "".join(f"    {field}: {kind}\n" for field, kind in fields.items())
    formatter = [sys.executable, "-m", "ruff", "format", "-"]
    return subprocess.check_output(formatter, input=text, cwd=ROOT, text=True)


def _types(settings: Mapping[str, Declared]) -> dict[str, str]:
    return {
        name: one.setting.keyword or _spelt(one.plain_type) + " | None" * (one.default is None)
        for name, one in settings.items()
    }


def _spelt(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"Literal[{', '.join(map(repr, get_args(kind)))}]"
    if get_origin(kind) is tuple:
        return f"Sequence[{_spelt(without_constraints(get_args(kind)[0]))}]"
    return str(kind.__name__)


def _tables() -> str:
    lines = []
    for section in Section:
        lines += ["", f"### {section}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += [_row(one) for one in EVERY_SETTING.values() if one.setting.section == section]
    return "\n".join(lines) + "\n"


def _row(one: Declared) -> str:
    marks = " †" * (one.setting.option is False) + " ‡" * (not one.setting.in_run_config)
    meaning = one.setting.help
    if get_origin(one.plain_type) is Literal:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(one.plain_type))}."
    return f"| `{one.name}`{marks} | {one.default_in_words} | {meaning} |"


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content, "utf-8")
