"""A node's own settings. They come from its node config, which the server cannot change."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import Context

from fedchi2_flwr.data.policy import UNRESTRICTED, Policy, read_policy
from fedchi2_flwr.data.records import Reading
from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.protocol.noise import Privacy
from fedchi2_flwr.protocol.rounds.base import Request
from fedchi2_flwr.protocol.study import parse

if TYPE_CHECKING:
    from fedchi2_flwr.data.journal import Journal

# Set by the in-process grid. An operator who sets it gives up the site's protections.
IN_PROCESS = "fedchi2-in-process"
DEFAULT_LOG = "fedchi2-log.jsonl"


class Site:
    """The policy that a node enforces, and the log that it keeps."""

    def __init__(self, context: Context) -> None:
        self._config, self._run_id = context.node_config, context.run_id
        self.virtual = is_virtual(context)

    def policy(self) -> Policy:
        if path := self._config.get("policy-path"):
            return read_policy(str(path))
        return UNRESTRICTED if self.virtual else Policy()

    def reading(self) -> Reading:
        settings = {key.replace("-", "_"): value for key, value in self._config.items()}
        try:
            return parse(
                Reading, {k: v for k, v in settings.items() if k in Reading.__struct_fields__}
            )
        except InputError as error:
            raise SiteError("the site's node config is invalid", f"node config: {error}") from None

    def log(self, event: str, **details: Any) -> None:
        """Write the entry, or refuse: nothing leaves a site unrecorded."""
        if (path := self._log_path()) is None:
            return
        try:
            _journal(path).append(run=self._run_id, event=event, **details)
        except OSError as error:
            raise SiteError("the site cannot write its log", f"{path}: {error}") from None

    def log_request(self, request: Request) -> None:
        self.log(
            "asked",
            round=type(request).__name__,
            method=request.method,
            columns=[variable.name for variable in request.question.variables],
            tables=request.question.tables,
            reveals=request.reveals,
        )

    def spend(self, budget: Privacy) -> None:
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
                    run=self._run_id, event="spent", epsilon=budget.epsilon, delta=budget.delta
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


def _journal(path: Path) -> "Journal":
    # Virtual clients keep no log, and should not pay for importing the lock.
    from fedchi2_flwr.data.journal import Journal

    return Journal(path)


def is_virtual(context: Context) -> bool:
    """Tell a simulated node from a real one.

    A partition id is not enough, since operators give one to real SuperNodes too. Flower runs
    simulated clients in Ray actors, and real ones in plain processes.
    """
    if context.node_config.get(IN_PROCESS) is True:
        return True
    ray = sys.modules.get("ray")
    in_actor = ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()
    return bool(in_actor) and context.node_config.keys() == {"partition-id", "num-partitions"}
