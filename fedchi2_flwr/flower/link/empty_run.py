"""The analyst's process as the ServerApp of an empty run, so the SuperLink sees no result.

The analyst submits an app with no code. The SuperLink launches nothing itself, and keeps the run's
task for whoever proves to have its secret. The analyst does so, and gets a token with which to send
messages to the nodes. Heartbeats keep the run alive until it is stopped.

Nothing of a study lives in the run. If the SuperLink forgets it, another will do as well.
"""

import hashlib
import io
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from typing import Any

import httpx

from fedchi2_flwr.federation.member_keys import node_pem
from fedchi2_flwr.federation.roster import Roster
from fedchi2_flwr.flower import internals as flower
from fedchi2_flwr.flower.link import link_clock, packets, superlink_client
from fedchi2_flwr.flower.link.packets import Packet
from fedchi2_flwr.flower.link.pieces import Call
from fedchi2_flwr.flower.link.superlink_client import LinkError

_EMPTY_APP = b"""\
[project]
name = "fedchi2-federation"
version = "1.0.0"
description = "Holds no code"
license = "Apache-2.0"
[tool.flwr.app]
publisher = "fedchi2"
[tool.flwr.app.components]
serverapp = "none:none"
clientapp = "none:none"
"""
_ZIP_MADE_ON_UNIX = 3
_RUNS_LISTED = 50
# A message outlives its timeout by this much, so that it never expires while it is awaited.
_TTL_MARGIN_SECONDS = 600


class EmptyRun:
    """The analyst's calls to the SuperLink. Each is tried once, and raises LinkError if it fails.

    After a failure, `is_open` tells whether the run can still be used.
    """

    def __init__(self, roster: Roster, secret: bytes) -> None:
        self._roster = roster
        self._sites_by_key = {node_pem(card): name for name, card in roster.sites.items()}
        self._token = _Token()
        signer = link_clock.AnalystSigner(secret)
        self._runtime = superlink_client.client(
            flower.RuntimeHttpClient, roster, signer, self._token, pieces=len(roster.sites)
        )
        self._control = superlink_client.beside(self._runtime, flower.ControlHttpClient)
        self._task: Any = None
        self._has_submitted = False
        self._closed = threading.Event()
        threading.Thread(target=self._keep_beating, daemon=True).start()

    @property
    def is_open(self) -> bool:
        """Whether there is a run, as far as this side knows."""
        return self._task is not None

    def open(self) -> None:
        """Start a run, and take over its task.

        If a response is lost here, what it would have handed over is left behind. The SuperLink
        ends a running task that sends no heartbeats, and gives any other to the next analyst.
        """
        bundle = _empty_bundle()
        fab = flower.fab_pb2.Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        with superlink_client.talking_to(self._roster):
            if not self._has_submitted:
                self._control.StartRun(flower.control_pb2.StartRunRequest(fab=fab))
                self._has_submitted = True
            task = self._acquire(fab.hash_str)
            # The input is of no use here, but Flower 1.42 starts a task only when it is pulled.
            self._runtime.PullTaskInput(flower.runtime_pb2.PullTaskInputRequest())
        self._task = task
        threading.Thread(target=self._free_abandoned_runs, daemon=True).start()

    def stop(self) -> None:
        """End the run. Unlike finishing its task, this makes the SuperLink free its messages."""
        if self._task is None:
            return
        request = flower.control_pb2.StopRunRequest(run_id=self._task.run_id)
        # The SuperLink objects if the run is over already, as after a response that was lost.
        with superlink_client.talking_to(self._roster), suppress(httpx.HTTPStatusError):
            self._control.StopRun(request)
        self._task = None

    def close(self) -> None:
        """Stop the heartbeats, and hang up."""
        self._closed.set()
        self._runtime.close()

    def connected_nodes(self) -> dict[str, int]:
        """Return the node id of each site that sends heartbeats, as it does while it counts."""
        with self._in_the_run():
            nodes = self._runtime.GetNodes(flower.runtime_pb2.GetNodesRequest()).nodes
        return {
            self._sites_by_key[node.public_key]: node.node_id
            for node in nodes
            if node.public_key in self._sites_by_key
        }

    def packet(self, call: Call, node_id: int, timeout: float) -> Packet:
        """Return a call as a message of this run."""
        ttl = timeout + _TTL_MARGIN_SECONDS
        now = superlink_client.superlink_now(self._roster)
        return packets.calling(call, self._task, node_id, now, ttl)

    def push(self, batch: Sequence[Packet]) -> None:
        """Send messages. If one is not accepted, `pull` gives the SuperLink's error for it."""
        request = flower.runtime_pb2.PushAppMessagesRequest(
            messages_list=[packet.head for packet in batch],
            message_object_trees=[packet.tree for packet in batch],
        )
        with self._in_the_run():
            self._runtime.PushMessages(request)

    def pull(self, message_ids: Sequence[str]) -> dict[str, Any]:
        """Return the replies that have come, by the id of the message that each answers.

        The SuperLink forgets a message as it hands over the reply. For a message that it does not
        have, or whose node is offline, it replies itself, with an error.
        """
        request = flower.runtime_pb2.PullAppMessagesRequest(message_ids=message_ids)
        with self._in_the_run():
            heads = self._runtime.PullMessages(request).messages_list
        return {head.metadata.reply_to_message_id: head for head in heads}

    def _acquire(self, fab_hash: str) -> Any:
        """Take over a run of the empty app, and return its task.

        Flower 1.42 lets anyone submit a run, and hands out whichever is pending. So the run of any
        other app is ended, unread.
        """
        request = flower.runtime_pb2.AcquireTaskRequest(
            supported_task_types=[flower.TaskType.SERVER_APP]
        )
        while True:
            self._token.value = ""
            acquired = self._runtime.AcquireTask(request)
            if not acquired.token:
                self._has_submitted = False
                raise LinkError("the SuperLink did not hand over a run")
            self._token.value = acquired.token
            if acquired.task.fab_hash == fab_hash:
                self._has_submitted = False
                return acquired.task
            failed = flower.runtime_pb2.PushTaskOutputRequest(sub_status="failed")
            self._runtime.PushTaskOutput(failed)

    @contextmanager
    def _in_the_run(self) -> Iterator[None]:
        """Notice a token that no longer holds: the SuperLink has restarted, or ended the run."""
        with superlink_client.talking_to(self._roster):
            try:
                yield
            except httpx.HTTPStatusError as error:
                if error.response.status_code == HTTPStatus.UNAUTHORIZED:
                    self._task = None
                raise

    def _free_abandoned_runs(self) -> None:
        """Clear up after analysts that were killed or cut off, whose runs have since expired.

        Flower 1.42 frees a finished run's objects whenever it lists the run. This has a connection
        of its own, so that no study waits for it.
        """
        control = superlink_client.client(flower.ControlHttpClient, self._roster)
        with closing(control), suppress(httpx.HTTPError):
            control.ListRuns(flower.control_pb2.ListRunsRequest(limit=_RUNS_LISTED))

    def _keep_beating(self) -> None:
        """The SuperLink waits a minute for a heartbeat, so the next one makes up for a lost one."""
        while not self._closed.wait(superlink_client.HEARTBEAT_SECONDS):
            if self.is_open:
                with suppress(httpx.HTTPError, LinkError, RuntimeError):
                    self._runtime.SendTaskHeartbeat(flower.runtime_pb2.SendTaskHeartbeatRequest())


class _Token:
    """Adds the token of the current task to each request, so one connection serves every run."""

    def __init__(self) -> None:
        self.value = ""

    def intercept(self, context: Any, call_next: Any) -> Any:
        token = self.value
        if token:
            context.request.headers[flower.TASK_TOKEN_HEADER] = token
        return call_next(context)


def _empty_bundle() -> bytes:
    """Return the app's bundle, the same on every machine. Flower's own builder is slow to load."""
    entry = zipfile.ZipInfo("pyproject.toml")
    entry.create_system = _ZIP_MADE_ON_UNIX
    bundle = io.BytesIO()
    with zipfile.ZipFile(bundle, "w") as archive:
        archive.writestr(entry, _EMPTY_APP)
    return bundle.getvalue()
