"""The CPU and memory that one virtual client uses for one message.

Virtual clients share a process, and a plain stopwatch would charge them unevenly for that:

    what they share           who would pay          so the meter
    imports                   the first client       stops while a module loads
    the data, before dealing  the first client       stops inside `uncharged`
    the protocol's caches     the first client       empties them, and every client pays
    the garbage collector     whoever sets it off    holds it back until the message is answered
"""

import builtins
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any

# Returns the seconds of CPU used so far.
CpuClock = Callable[[], float]

# The packages whose caches hold work that each real device would do for itself.
_PROTOCOL = tuple(f"fedchi2_flwr.{name}." for name in ("releases", "secagg", "site", "stats"))
# Written to Linux's /proc/self/clear_refs, this sets the peak of resident memory to its present.
_RESET_PEAK = "5"


class Meter:
    """Adds up what a process uses between each `start` and `stop`.

    Attributes
    ----------
    cpu_seconds
        The CPU time so far.
    peak_bytes
        The most by which resident memory has grown. It stays 0 on systems other than Linux.
    """

    def __init__(self, clock: CpuClock) -> None:
        self.cpu_seconds = 0.0
        self.peak_bytes = 0
        self._clock = clock
        self._started_at = 0.0
        self._resident_at_start: int | None = None
        self._held_bytes = 0

    def start(self) -> None:
        """Begin or resume measuring."""
        try:
            Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
            self._resident_at_start, _ = _resident_and_peak()
        except (OSError, KeyError):
            self._resident_at_start = None
        self._started_at = self._clock()

    def stop(self) -> None:
        """Add what was used since `start`."""
        self.cpu_seconds += self._clock() - self._started_at
        if self._resident_at_start is None:
            return
        resident, peak = _resident_and_peak()
        self.peak_bytes = max(self.peak_bytes, self._held_bytes + peak - self._resident_at_start)
        self._held_bytes += resident - self._resident_at_start


_RUNNING: ContextVar[Meter | None] = ContextVar("fedchi2_meter", default=None)


@contextmanager
def metered(clock: CpuClock) -> Iterator[Meter]:
    """Measure the block as the work of one device. Read the meter after the block."""
    for cached in _protocol_caches(len(sys.modules)):
        cached.cache_clear()
    meter = Meter(clock)
    with _collector_held_back(), _imports_uncharged():
        token = _RUNNING.set(meter)
        meter.start()
        try:
            yield meter
        finally:
            meter.stop()
            _RUNNING.reset(token)


@contextmanager
def uncharged() -> Iterator[None]:
    """Stop the running meter, if there is one, for work that only a simulation has."""
    meter = _RUNNING.get()
    if meter is None:
        yield
        return
    meter.stop()
    token = _RUNNING.set(None)
    try:
        yield
    finally:
        _RUNNING.reset(token)
        meter.start()


@contextmanager
def _collector_held_back() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _imports_uncharged() -> Iterator[None]:
    """A client imports much of its code on first use, so there is no list to load beforehand."""
    plain_import = builtins.__import__

    def import_uncharged(name: str, *arguments: Any, **keywords: Any) -> Any:
        if name in sys.modules:
            return plain_import(name, *arguments, **keywords)
        with uncharged():
            return plain_import(name, *arguments, **keywords)

    builtins.__import__ = import_uncharged
    try:
        yield
    finally:
        builtins.__import__ = plain_import


@lru_cache(maxsize=1)
def _protocol_caches(_modules_loaded: int) -> list[Any]:
    """Find the cached functions. The search is repeated only when more modules have loaded."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PROTOCOL)]
    return [
        value
        for module in modules
        for value in vars(module).values()
        if hasattr(value, "cache_clear") and value.__module__ == module.__name__
    ]


def _resident_and_peak() -> tuple[int, int]:
    """Return this process's resident memory and its peak, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    resident, peak = (1024 * int(status[key].split()[0]) for key in ("VmRSS", "VmHWM"))
    return resident, peak
