"""The package's exceptions. Each says who is at fault."""

from enum import Enum


class FedChi2Error(Exception):
    """Base class of every error that this package raises on purpose."""


class InputError(FedChi2Error, ValueError):
    """The caller's data or settings are wrong. The command line exits with 2."""


class TooFewRecordsError(InputError):
    """The pooled records leave nothing to analyse. With a subgroup, that may be its doing."""


class SiteError(InputError):
    """A site cannot or will not answer.

    Only `reason` is sent to the server, so it must hold nothing from the site's data. The
    `detail` is for whoever operates the site.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason


class Fault(Enum):
    """All that the server may learn of how a site's records failed a request.

    The value is the wording. A fault travels as a flag, whose number is in `releases.slots`.
    """

    UNREADABLE = "the data could not be read"
    NO_COLUMN = "the data lack a column, or have it twice"
    UNDECLARED = "a column has values that are not among its levels, or are not numbers"
    UNRELEASABLE = (
        "a column looks like an identifier, a measurement or totals, or has too many or too long "
        "labels"
    )
    SECOND_HEADER = "the first rows look like a second header (site setting `skip_rows`)"
    UNNAMED_COUNTS = "the file looks like counts, and not like records (site setting `weight`)"
    SURVEY_WEIGHTS = (
        "the weights look like a survey's, and not like counts (site setting `confirm`)"
    )
    TOTALS = "some rows of counts are the totals of others (site setting `totals`)"
    MISSING_CODE = "a column of numbers has a code such as -99 that is not listed under `missing`"
    COUNTS = "the values are not whole numbers in the shape that was asked for"
    UNEQUAL_TOTALS = "same_totals is set, but the tables' column totals differ"
    BOUND = "a value is not finite or exceeds the public bound of the sum"
    STALE = "the counts exceed the marginals, which are wrong or out of date"
    OUT_OF_RANGE = (
        "a column has a number outside its `range` (to go on, mend the data, widen the range, or "
        'set `outside` to "clip" or "missing")'
    )
    NOT_A_DATE = (
        "a column of dates has a value that is not written as 2024-03-29 (`date-format` in the "
        "site's mapping)"
    )
    TWO_SPELLINGS = (
        "a column seems to spell one level in two ways, such as F and female (join them with "
        "`aliases`)"
    )
    NOT_COUNTS = (
        "a time is negative, or a Poisson model's outcome has a negative number or a fraction, or "
        "its exposure has a number that is not above 0 (to leave those records out, use `where`)"
    )


class RecordsError(SiteError):
    """The site's records do not fit the request.

    To say so by name would tell the server about them, so it goes through the masked sum.
    """

    def __init__(self, fault: Fault, detail: str = "", column: str | None = None) -> None:
        where = "" if column is None else f" (column {column!r})"
        super().__init__(f"at the site, {fault.value}{where}", detail)
        self.fault = fault
        self.column = column


class ProtocolError(FedChi2Error):
    """The run failed and gave no result. The command line exits with 1."""


class MessageError(ProtocolError):
    """A peer sent a message that is malformed, out of order or unsafe to answer."""


class DropoutError(ProtocolError):
    """Too few clients or keepers are left."""


class RefusalError(ProtocolError):
    """A site declined to take part, and gave a reason."""
