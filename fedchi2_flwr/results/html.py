"""A result as one self-contained HTML page, without scripts or outside resources."""

import os
import tomllib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedchi2_flwr.results import charts, grids, methods, text
from fedchi2_flwr.results.fields import Result
from fedchi2_flwr.results.files import write_atomically
from fedchi2_flwr.text import printable

if TYPE_CHECKING:
    import jinja2


def write_report(result: Result, path: str | os.PathLike[str]) -> None:
    """Write a result as one HTML page that needs no other file and runs no script.

    Parameters
    ----------
    result : Chi2Result, BatchResult, Table1Result or StudyResult
        The result, fresh or read back with `result_from_json`.
    path : str or path
        Where to write. The file is either whole or as it was.

    Raises
    ------
    InputError
        If the file cannot be written.

    Examples
    --------
    >>> from fedchi2_flwr import chi2_contingency
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_report(chi2_contingency([[[8, 3], [4, 7]]] * 3), f"{folder}/report.html")
    """
    if not isinstance(result, Result):
        raise TypeError("a report needs a result of this package")
    write_atomically(Path(path), rendered(result, "page"))


def rendered(result: Result, template: str) -> str:
    return _templates().get_template(template).render(result=result).lstrip() + "\n"


def _study_lines(study: dict[str, Any]) -> list[str]:
    import tomli_w

    return tomli_w.dumps(study).split("\n")[:-1]


@cache
def _templates() -> "jinja2.Environment":
    import jinja2
    from markupsafe import Markup

    def inert(value: object) -> object:
        # Escaping leaves control and direction characters, which could still reorder the page.
        is_users_text = isinstance(value, str) and not isinstance(value, Markup)
        return printable(str(value)) if is_users_text else value

    environment = jinja2.Environment(
        loader=jinja2.DictLoader(
            tomllib.loads(Path(__file__).with_name("templates.toml").read_text("utf-8"))
        ),
        autoescape=True,
        finalize=inert,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.globals.update(
        text=text, charts=charts, grids=grids, methods=methods, study_lines=_study_lines
    )
    return environment
