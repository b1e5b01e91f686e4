"""A node's own settings. They come from its node config, which the server cannot change."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.notices import worded
from fedchi2_flwr.releases.base import Release
from fedchi2_flwr.releases.noise import Budget
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.rounds import Round
from fedchi2_flwr.site.policy import UNRESTRICTED, Policy, read_policy
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.settings import build

if TYPE_CHECKING:
    from fedchi2_flwr.journal import Journal

DEFAULT_LOG = "fedchi2-log.jsonl"


class Node:
    """The policy that a node enforces, and the log that it keeps."""

    def __init__(self, config: Mapping[str, Any], run_id: int, virtual: bool) -> None:
        self._config, self.run_id, self.virtual = config, run_id, virtual

    def policy(self) -> Policy:
        if path := self._config.get("policy-path"):
            return read_policy(str(path))
        return UNRESTRICTED if self.virtual else Policy()

    def reading(self) -> Reading:
        settings = {key.replace("-", "_"): value for key, value in self._config.items()}
        try:
            return build(Reading, settings)
        except InputError as error:
            raise SiteError("the site's node config is invalid", f"node config: {error}") from None

    def log(self, event: str, **details: Any) -> None:
        """Write the entry, or refuse: nothing leaves a site unrecorded."""
        if (path := self._log_path()) is None:
            return
        try:
            _journal(path).append(run=self.run_id, event=event, **details)
        except OSError as error:
            raise SiteError("the site cannot write its log", f"{path}: {error}") from None

    def log_plan(self, plan: Plan) -> None:
        """Record the whole study at setup, whatever becomes of it."""
        if self._log_path():
            asked = _described(plan.question, plan.possible_releases)
            self.log("asked", round="Plan", plan=plan.digest, **asked)

    def log_round(self, current: Round) -> None:
        if self._log_path():
            names = " and ".join(dict.fromkeys(type(r).__name__ for r in current.releases))
            self.log("asked", round=names, **_described(current.question, current.releases))

    def spend(self, budget: Budget) -> None:
        """Charge a round to the log before its values leave, whether or not the run ends well."""
        if (path := self._log_path()) is None:
            return
        journal, policy = _journal(path), self.policy()
        try:
            with journal.lock:
                if policy.total_epsilon is not None:
                    spent = [entry for entry in journal.entries() if entry.get("event") == "spent"]
                    policy.check_total(
                        budget.epsilon + sum(entry["epsilon"] for entry in spent),
                        budget.delta + sum(entry["delta"] for entry in spent),
                    )
                journal.append(
                    run=self.run_id, event="spent", epsilon=budget.epsilon, delta=budget.delta
                )
        except SiteError:
            raise
        except (InputError, OSError) as error:
            raise SiteError("the site cannot use its log of spent privacy", str(error)) from None

    def _log_path(self) -> Path | None:
        if path := self._config.get("log-path"):
            return Path(str(path))
        if policy := self._config.get("policy-path"):
            return Path(str(policy)).with_name(DEFAULT_LOG)
        return None if self.virtual else Path(DEFAULT_LOG)


def _described(question: Question, releases: Sequence[Release]) -> dict[str, Any]:
    tables = {table for release in releases for table in release.tables}
    facts = (fact for release in releases for fact in release.reveals(question))
    return {
        "method": ", ".join(dict.fromkeys(release.counts_as(question) for release in releases)),
        "releases": list(dict.fromkeys(release.kind for release in releases)),
        "columns": [variable.name for variable in question.variables],
        "tables": sum(question.block(table).layers for table in tables),
        "reveals": list(dict.fromkeys(map(worded, facts))),
    }


def _journal(path: Path) -> "Journal":
    # Virtual clients keep no log, and should not pay for importing the lock.
    from fedchi2_flwr.journal import Journal

    return Journal(path)
