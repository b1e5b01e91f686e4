"""What a site keeps for itself: its policy, its log, its lasting secret and its data releases.

They are named in its node config, which the server cannot change. `gate` applies them to a study.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.secagg.primitives import KEY_BYTES
from fedchi2_flwr.site.policy import DEFAULT, UNRESTRICTED, Policy, read_policy
from fedchi2_flwr.study.origin import READING_LISTS, Reading
from fedchi2_flwr.study.settings import build

if TYPE_CHECKING:
    from fedchi2_flwr.site.data_releases import DataReleases
    from fedchi2_flwr.site.history import History
    from fedchi2_flwr.site.parsed_files import Parsed
    from fedchi2_flwr.site.past import LogEvent, Past
    from fedchi2_flwr.site.site_journal import SiteJournal

DEFAULT_LOG = "fedchi2-log.jsonl"
_MOST_POLICIES_REMEMBERED = 256


class Node:
    """The policy that a site enforces, and the log that it keeps.

    A node lasts for one message, so an edit to the policy applies from the next message on.

    Parameters
    ----------
    config
        The node config, with keys such as `policy-path` and `log-path`.
    run_id
        Flower's run, which goes into each entry of the log.
    virtual
        Whether the site is simulated. Unless its config says otherwise, it then allows everything
        and keeps no log.
    approved
        Whether the site's operator has approved the study in hand.
    stays_frozen
        Whether a data release, once made, is used until the policy says `frozen-data = false`.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        run_id: int,
        virtual: bool,
        approved: bool = False,
        stays_frozen: bool = False,
    ) -> None:
        self.run_id = run_id
        self.virtual = virtual
        self._config = config
        self._approved = approved
        self._stays_frozen = stays_frozen

    @cached_property
    def policy(self) -> Policy:
        """The rules in the site's policy file, or the default ones if it names none."""
        if path := self._config.get("policy-path"):
            policy = _parsed_policy(str(path)).get(partial(read_policy, str(path)))
            is_left_open = not policy.freezes_data and policy.frozen_data is None
            if is_left_open and self._stays_frozen and self._data_folder.exists():
                policy = structs.replace(policy, frozen_data=True)
            return policy.with_approval() if self._approved else policy
        return UNRESTRICTED if self.virtual else DEFAULT

    @property
    def own_columns(self) -> tuple[str, ...] | None:
        """The names by which the site finds its header, or None if it has no secrets."""
        if self.policy is UNRESTRICTED:
            return None
        return self.policy.columns or ()

    @property
    def keeps_log(self) -> bool:
        """Whether `log` writes anything. Every real site does."""
        return self._log_path is not None

    @property
    def may_keep(self) -> bool:
        """Whether the node config lets this node be a keeper. It does unless `keeper` is false."""
        keeper = self._config.get("keeper", True)
        if not isinstance(keeper, bool):
            raise SiteError("`keeper` in the site's node config must be true or false, unquoted")
        return keeper

    @cached_property
    def data_releases(self) -> "DataReleases | None":
        """The frozen copies of the site's data, beside its log, if its policy wants them.

        A simulated site has none, since its analyst holds the data anyway.
        """
        if self.virtual or self._log_path is None or not self.policy.freezes_data:
            return None
        from fedchi2_flwr.site.data_log import FIRST_DATA_SET

        # Where nodes share a log, the node's file says which data set is its own.
        later_sets = self.past().data.later_sets if self._data_path else {}
        own = (number for number in later_sets if self._data_path == later_sets[number].source)
        return self.data_set(next(own, FIRST_DATA_SET))

    def data_set(self, number: int) -> "DataReleases":
        """Return the releases of one of the data sets that share the log. Most sites have one."""
        from fedchi2_flwr.site.data_releases import DataReleases

        return DataReleases(self._data_folder, number, lambda: self.past().data, self.log)

    def holder(self, me: int) -> str:
        """Return what tells the node with this id from others that share its log."""
        return self._data_path or f"node {me}"

    @property
    def policy_path(self) -> str:
        """The site's policy file, or "" if it has none."""
        return str(self._config.get("policy-path", ""))

    def reading(self) -> Reading:
        """Return the settings in the node config that say how to read the site's file."""
        settings = {key.replace("-", "_"): value for key, value in self._config.items()}
        # A node config cannot hold a list, so its items are separated by commas.
        for key in settings.keys() & READING_LISTS:
            settings[key] = [item.strip() for item in str(settings[key]).split(",") if item]
        try:
            return build(Reading, settings)
        except InputError as error:
            raise SiteError("the site's node config is invalid", f"node config: {error}") from None

    def secret(self) -> bytes | None:
        """Return the site's lasting secret, made on first use and kept beside its log."""
        if self._log_path is None:
            return None
        path = self._log_path.with_name(f"{self._log_path.name}.key")
        with self.log_locked():
            if not path.exists() or path.stat().st_size == 0:
                _make_secret(path)
            secret = path.read_bytes()
            # A power cut can leave NUL bytes, which would be a key that everyone knows.
            if len(secret) != KEY_BYTES or not any(secret):
                raise InputError(
                    f"{path} is damaged; put back a copy of it. If there is none, delete it: a "
                    "repeated study then gets new noise once, which it can average with the old"
                )
        return secret

    def log(self, event: "LogEvent", **details: Any) -> None:
        """Write the entry, or refuse: nothing leaves a site unrecorded."""
        try:
            if self._journal:
                self._journal.append(run=self.run_id, event=event, **details)
        except InputError as error:
            raise SiteError("the site cannot write its log", str(error)) from None
        except OSError as error:
            raise SiteError("the site cannot write its log", f"{self._log_path}: {error}") from None

    def past(self) -> "Past":
        """Return what the log says that bears on new requests. It holds while the log is locked."""
        # Only the gate asks for this, and a keeper's steps do without both.
        from fedchi2_flwr.site.past import Past

        with self.log_locked():
            return self._journal.summary(Past) if self._journal else Past()

    def history(self, plan: Plan, me: int) -> "History":
        """Return the site's earlier answers, as they bear on a plan. `me` is its id in the sum."""
        from fedchi2_flwr.site.history import History

        with self.log_locked():
            return History(self.past(), self.policy, plan, me)

    @contextmanager
    def log_locked(self) -> Iterator[None]:
        """Hold the log's lock, so that no other run comes between a decision and its entry.

        A damaged log becomes a refusal that names none of the site's files.
        """
        try:
            with self._journal.lock if self._journal else nullcontext():
                yield
        except SiteError:
            raise
        except (InputError, OSError) as error:
            reason = "the site cannot use its log, or the key beside it"
            raise SiteError(reason, str(error)) from None

    @cached_property
    def _journal(self) -> "SiteJournal | None":
        if self._log_path is None:
            return None
        # Virtual clients keep no log, and should not pay for importing the lock.
        from fedchi2_flwr.site.site_journal import SiteJournal

        return SiteJournal(self._log_path)

    @property
    def _data_folder(self) -> Path:
        return Path(f"{self._log_path}.data")

    @property
    def _data_path(self) -> str | None:
        path = self._config.get("data-path")
        return os.path.abspath(str(path)) if path else None

    @cached_property
    def _log_path(self) -> Path | None:
        if path := self._config.get("log-path"):
            return Path(str(path))
        if policy := self._config.get("policy-path"):
            return Path(str(policy)).with_name(DEFAULT_LOG)
        return None if self.virtual else Path(DEFAULT_LOG)


@lru_cache(_MOST_POLICIES_REMEMBERED)
def _parsed_policy(path: str) -> "Parsed[Policy]":
    from fedchi2_flwr.site.parsed_files import Parsed

    return Parsed(path)


def _make_secret(path: Path) -> None:
    """Write a new secret, which is whole and on disk before anything can use it."""
    from fedchi2_flwr.journal import sync_folder

    path = path.resolve()
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(os.urandom(KEY_BYTES))
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    sync_folder(path.parent)
