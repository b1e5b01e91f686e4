"""The analyst's connection to a federation."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import NamedTuple, Self, Unpack

from fedchi2_flwr.engine.finishing import finished, open_ledger
from fedchi2_flwr.engine.session import Progress, Reporter
from fedchi2_flwr.engine.study import Study, study_from
from fedchi2_flwr.errors import DropoutError
from fedchi2_flwr.federation import access
from fedchi2_flwr.federation.asking import Analyst, Inquiry
from fedchi2_flwr.federation.member import Member
from fedchi2_flwr.federation.roster import Roster
from fedchi2_flwr.federation.status import SiteStatus, status_of
from fedchi2_flwr.flower.link.link_transport import CONNECT_SECONDS, LinkTransport
from fedchi2_flwr.flower.link.superlink_client import LinkError, TurnedDownError
from fedchi2_flwr.keywords import StudyKeywords
from fedchi2_flwr.results.kinds import AnyResult
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.text import joined

_RETRY_SECONDS = 0.25


class _RosterAndTransport(NamedTuple):
    """An open connection, and the federation file with which it was made."""

    roster: Roster
    transport: LinkTransport


class Federation:
    """Ask a federation's sites any number of questions, on one connection.

    It connects at the first question. If the connection is lost or the SuperLink restarts, even
    in the middle of a study, it goes on as soon as it can, within the study's `timeout`.

    Parameters
    ----------
    folder : str or path
        The analyst's folder, from `fedchi2 federation init` or `fedchi2 analyst init`.

    Examples
    --------
    >>> with Federation("coordinator") as federation:  # doctest: +SKIP
    ...     first = federation.run("chest-pain.toml")
    ...     second = federation.run("chest-pain.toml", method="table")
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._member = Member(folder, "analyst")
        self._connection: _RosterAndTransport | None = None
        # A fault in the folder should show now, and not at the first question.
        self._analyst()

    def run(
        self, study: str | os.PathLike[str] | None = None, **settings: Unpack[StudyKeywords]
    ) -> AnyResult:
        """Run a study file, or the study that the keywords describe, as in `run_study`.

        Raise ProtocolError, with the sites' names, if any refuses, fails or is offline.
        """
        progress = settings.pop("progress", None)
        parsed = study_from(RawSettings(study, settings))
        open_ledger(parsed)
        return finished(self._ask(parsed.without_ledger(), progress), parsed)

    def status(
        self, study: str | os.PathLike[str] | None = None, **settings: Unpack[StudyKeywords]
    ) -> list[SiteStatus]:
        """Return each site's `name`, `online` and `version`. A study adds `accepts`, `reason`."""
        analyst = self._analyst()
        terms = None
        if study or settings:
            terms = analyst.terms(study_from(RawSettings(study, settings)))
        with self._advising():
            return status_of(analyst, self._transport(analyst), terms)

    def close(self) -> None:
        """End the connection. A later question opens a new one."""
        connection = self._connection
        self._connection = None
        if connection is not None:
            connection.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _ask(self, study: Study, progress: Reporter | None) -> AnyResult:
        with self._advising():
            return self._run_when_online(study, progress)

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except LinkError as error:
            advice = f"For details, run `fedchi2 analyst diagnose {self._member.folder}`"
            raise LinkError(f"{error}. {advice}") from None

    def _run_when_online(self, study: Study, progress: Reporter | None) -> AnyResult:
        """Wait until all the study's sites are online, and then run it."""
        analyst = self._analyst()
        timeout = study.common.participation.timeout
        sites = analyst.terms(study).sites
        deadline = time.monotonic() + timeout
        transport = self._transport(analyst)
        reported: tuple[str, ...] = ()
        while True:
            online = _online_by(deadline, transport)
            offline = tuple(site for site in sites if site not in online)
            if not offline:
                return Inquiry(analyst, transport, study, progress).run()
            if time.monotonic() > deadline:
                raise DropoutError(f"{joined(offline)} did not come online within {timeout:g} s")
            if progress and offline != reported:
                progress(Progress(0, "wait", len(sites) - len(offline), len(sites), offline))
            reported = offline
            time.sleep(_RETRY_SECONDS)

    def _analyst(self) -> Analyst:
        """Read the folder afresh: the analyst may have joined a newer federation file."""
        roster = self._member.roster()
        return Analyst(self._member.name, self._member.keys(roster), roster)

    def _transport(self, analyst: Analyst) -> LinkTransport:
        """Return the transport for the analyst's current federation file."""
        roster = analyst.roster
        if self._connection is not None and self._connection.roster != roster:
            self.close()
        if self._connection is None:
            secret = access.unboxed(roster.access[analyst.name], analyst.keys)
            self._connection = _RosterAndTransport(roster, LinkTransport(roster, secret))
        return self._connection.transport


def _online_by(deadline: float, transport: LinkTransport) -> set[str]:
    """Return the sites that are online: none, while the SuperLink may yet come within reach."""
    try:
        return transport.online(min(deadline - time.monotonic(), CONNECT_SECONDS))
    except LinkError as error:
        # A wrong certificate or password is not mended by waiting out the timeout.
        if isinstance(error, TurnedDownError) or time.monotonic() >= deadline:
            raise
        return set()


def ask(folder: str, study: Study, progress: Reporter | None) -> AnyResult:
    """Run one parsed study, for the command line."""
    with Federation(folder) as federation:
        return federation._ask(study, progress)
