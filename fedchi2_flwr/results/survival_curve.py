"""One group's Kaplan–Meier curve at the study's times, and how its numbers are written."""

from collections.abc import Iterator
from dataclasses import dataclass

from fedchi2_flwr.render.document import TableRow
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.render.survival_plot import PlottedCurve, PlottedPoint, written_time
from fedchi2_flwr.results import phrases

SKIPPED = "skipped"
NOT_REACHED = "not reached"


@dataclass(frozen=True, kw_only=True)
class SurvivalCurve:
    """One group's curve. Every tuple has an item for each of the `times`.

    Attributes
    ----------
    group
        The level of x, or "Overall" for a whole cohort.
    n, events
        The group's records, and those with the event. `events` is None if it is withheld.
    median, median_withheld
        The median survival time. It is None if the curve stays above one half, or if it is withheld
        for want of `min_cell` records on each side.
    survival
        The estimate. It is None at a skipped time, and past the last follow-up unless it is 0.
    se, low, high
        Greenwood's standard error, and the interval. A survival of 0 or 1 has no interval.
    at_risk, at_risk_high
        The records whose time is this or later. Under `min_cell` their number is rounded down, and
        `at_risk_high` is the most that it can be. Otherwise the two are equal.
    skipped
        Whether `min_cell` kept this time closed. All its numbers are then None.
    """

    group: str
    n: int
    events: int | None
    median: float | None
    median_withheld: bool = False
    times: tuple[float, ...]
    survival: tuple[float | None, ...]
    se: tuple[float | None, ...]
    low: tuple[float | None, ...]
    high: tuple[float | None, ...]
    at_risk: tuple[int | None, ...]
    at_risk_high: tuple[int | None, ...]
    skipped: tuple[bool, ...]

    def __post_init__(self) -> None:
        estimates = self.survival, self.se, self.low, self.high
        for items in (*estimates, self.at_risk, self.at_risk_high, self.skipped):
            if len(items) != len(self.times):
                raise ValueError("a curve needs one value for each of its times")

    @property
    def is_rounded(self) -> bool:
        """Whether some number at risk is only known to lie in a range."""
        return self.at_risk != self.at_risk_high

    @property
    def passes_follow_up(self) -> bool:
        """Whether some time lies past the group's last follow-up, where the curve is undefined."""
        pairs = zip(self.survival, self.skipped, strict=True)
        return any(survival is None and not is_skipped for survival, is_skipped in pairs)

    @property
    def lacks_an_interval(self) -> bool:
        """Whether survival is 0 or 1 at some time after the start."""
        pairs = zip(self.times, self.survival, strict=True)
        return any(time and survival in (0, 1) for time, survival in pairs)

    @property
    def written_median(self) -> str:
        """The median as a table shows it."""
        if self.median is not None:
            return written_time(self.median)
        return phrases.WITHHELD if self.median_withheld else NOT_REACHED

    def table_rows(self, indented: bool) -> Iterator[TableRow]:
        """Yield a row for each time, with the number at risk and the survival."""
        for place, time in enumerate(self.times):
            cells = ["", SKIPPED]
            if not self.skipped[place]:
                cells = [self._written_at_risk(place), self._written_survival(place)]
            yield TableRow(written_time(time), cells, indented=indented)

    def sheet_rows(self) -> Iterator[SheetRow]:
        """Yield a row for each time, which repeats what holds for the whole group."""
        for place, time in enumerate(self.times):
            yield {
                "group": self.group,
                "time": time,
                "survival": self.survival[place],
                # Plain `se`, `low` and `high` are a coefficient's, in the same sheet.
                "survival_se": self.se[place],
                "survival_low": self.low[place],
                "survival_high": self.high[place],
                "at_risk": self.at_risk[place],
                "at_risk_high": self.at_risk_high[place],
                "skipped": self.skipped[place],
                "n": self.n,
                "events": self.events,
                "median": self.median,
                "median_withheld": self.median_withheld,
            }

    def plotted(self, label: str) -> PlottedCurve:
        """Return the points to draw. A curve starts at time 0, with everyone at risk."""
        points = [] if 0 in self.times else [PlottedPoint(0, f"{self.n:,}", survival=1)]
        for place, time in enumerate(self.times):
            point = PlottedPoint(
                time,
                at_risk=phrases.count(self.at_risk[place]),
                survival=self.survival[place],
                interval=self._interval(place),
                is_skipped=self.skipped[place],
            )
            points.append(point)
        return PlottedCurve(label, points)

    def _interval(self, place: int) -> tuple[float, float] | None:
        low = self.low[place]
        high = self.high[place]
        return None if low is None or high is None else (low, high)

    def _written_at_risk(self, place: int) -> str:
        least = phrases.count(self.at_risk[place])
        most = phrases.count(self.at_risk_high[place])
        return least if least == most else f"{least}–{most}"

    def _written_survival(self, place: int) -> str:
        survival = self.survival[place]
        if survival is None:
            return phrases.NOT_APPLICABLE
        interval = self._interval(place)
        if interval is None:
            return f"{survival:.0%}"
        return "{} ({} to {})".format(*map(_percentage, (survival, *interval)))


def _percentage(share: float) -> str:
    """Write a share that is neither 0 nor 1, and must not look so."""
    text = f"{share:.1%}"
    return {"100.0%": ">99.9%", "0.0%": "<0.1%"}.get(text, text)
