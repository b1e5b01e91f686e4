"""Writing results, so that a file is either whole or as it was."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.results.base import Result


def write_report(result: Result, path: str | os.PathLike[str]) -> None:
    """Write a result as one HTML page that needs no other file and runs no script.

    Parameters
    ----------
    result : Chi2Result, BatchResult, Table1Result, RegressionResult, SurvivalResult or StudyResult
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
    write_atomically(Path(path), result.to_html())


def write_result(result: Result, path: Path) -> None:
    """Write CSV or Markdown if the name ends in .csv or .md, and otherwise JSON."""
    write_atomically(path, _text_by_suffix(result, path) or result.to_json() + "\n")


def write_page(result: Result, path: Path) -> None:
    """Write CSV or Markdown if the name ends in .csv or .md, and otherwise HTML."""
    write_atomically(path, _text_by_suffix(result, path) or result.to_html())


def check_writable(path: Path) -> None:
    """Fail before a run, whose result could otherwise be lost."""
    folder = Path(os.path.realpath(path)).parent
    try:
        # Unlike `exists`, this fails for a loop of links.
        with suppress(FileNotFoundError):
            path.stat()
        # A file is replaced within its folder, while a pipe or a device is written to.
        changed = path if _is_special(path) else folder
        is_writable = not path.is_dir() and folder.is_dir() and os.access(changed, os.W_OK)
    except OSError as error:
        raise InputError(f"cannot write {str(path)[:200]}: {error.strerror}") from None
    if not is_writable:
        raise InputError(f"cannot write {path}: it must be a file in a writable folder")


def write_atomically(path: Path, text: str) -> None:
    """Leave either the old file or the whole new one, with its mode and behind its links."""
    try:
        if _is_special(path):
            # A pipe or a device must not be replaced.
            path.write_text(text, "utf-8", newline="")
            return
        target = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fedchi2-") as folder:
            draft = Path(folder, "draft")
            with draft.open("w", encoding="utf-8", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                _copy_access(target, draft)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _is_special(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _copy_access(source: Path, draft: Path) -> None:
    """Give the draft the owner, group and mode of the file that it replaces, as far as allowed."""
    old = source.stat()
    mode = stat.S_IMODE(old.st_mode)
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
        if draft.stat().st_gid != old.st_gid:
            # The old group's rights must not pass to another.
            mode &= ~stat.S_IRWXG
    draft.chmod(mode)


def _text_by_suffix(result: Result, path: Path) -> str | None:
    writers = {".csv": result.to_csv, ".md": result.to_markdown}
    write = writers.get(path.suffix.lower())
    return write() if write else None
