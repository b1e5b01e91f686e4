"""Progress, errors and the result as lines of a run's log, Flower's only way back to the caller.

Payloads are in base64, so nothing that a site or a label says can pass for such a line.
"""

import base64
import re
import time
import zlib
from collections.abc import Callable

from fedchi2_flwr.engine.session import Progress
from fedchi2_flwr.errors import FedChi2Error, InputError, ProtocolError
from fedchi2_flwr.results.fields import Result
from fedchi2_flwr.results.types import AnyResult, result_from_json

_LINE = re.compile(r"@fedchi2 (progress|part|done|input-error|error) ([\w+/= -]*)")
_CHUNK = 60_000
_PROGRESS_SECONDS = 0.5


class ProgressPrinter:
    def __init__(self) -> None:
        self._last = 0.0

    def __call__(self, progress: Progress) -> None:
        due = time.monotonic() - self._last > _PROGRESS_SECONDS
        if due or progress.replies in (0, progress.asked):
            self._last = time.monotonic()
            text = f"{progress.exchange} {progress.stage} {progress.replies} {progress.asked}"
            print(_line("progress", text), end="", flush=True)


def result_lines(result: Result) -> str:
    text = _packed(result.to_json())
    parts = [_line("part", text[start : start + _CHUNK]) for start in range(0, len(text), _CHUNK)]
    return "".join([*parts, _line("done", "-")])


def error_line(error: FedChi2Error) -> str:
    return _line("input-error" if isinstance(error, InputError) else "error", _packed(str(error)))


class LogReader:
    """Is fed a run's log, line by line."""

    def __init__(self, progress: Callable[[Progress], None]) -> None:
        self._progress, self._parts = progress, list[str]()
        self.other_lines: list[str] = []

    def feed(self, line: str) -> AnyResult | None:
        """Return the result once it is complete, or raise the run's error."""
        match = _LINE.fullmatch(line.strip())
        if match is None:
            self.other_lines.append(line.rstrip())
            return None
        kind, payload = match.groups()
        if kind == "progress":
            exchange, stage, replies, asked = payload.split()
            self._progress(Progress(int(exchange), stage, int(replies), int(asked)))
        elif kind == "part":
            self._parts.append(payload)
        elif kind == "done":
            return result_from_json(_unpacked("".join(self._parts)))
        else:
            raise (InputError if kind == "input-error" else ProtocolError)(_unpacked(payload))
        return None


def _line(kind: str, payload: str) -> str:
    # Other threads write to the same log, so each line starts with its own break.
    return f"\n@fedchi2 {kind} {payload}\n"


def _packed(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _unpacked(payload: str) -> str:
    try:
        return zlib.decompress(base64.b64decode(payload)).decode()
    except (ValueError, zlib.error):
        raise ProtocolError("the result was damaged in the run's log") from None
