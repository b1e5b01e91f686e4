"""The package's exceptions. Each says who is at fault."""


class FedChi2Error(Exception):
    """Base class of every error that this package raises on purpose."""


class InputError(FedChi2Error, ValueError):
    """The caller's data or settings are wrong. The command line exits with 2."""


class SiteError(InputError):
    """A site cannot or will not answer.

    Only `reason` is sent to the server, so it must hold nothing from the site's data. The
    `detail` is for whoever operates the site.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason


class ProtocolError(FedChi2Error):
    """The run failed and gave no result. The command line exits with 1."""


class MessageError(ProtocolError):
    """A peer sent a message that is malformed, out of order or unsafe to answer."""


class DropoutError(ProtocolError):
    """Too few clients or keepers are left."""


class RefusalError(ProtocolError):
    """A site declined to take part, and gave a reason."""
