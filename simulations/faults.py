"""Does a bad network ever give a wrong answer, and do runs finish when a third of the clients go?

Every run here uses real masking. A schedule's faults follow from its seed; keys and keepers do not.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod
from scipy import stats

from fedchi2_flwr import (
    FedChi2Client,
    FedChi2Strategy,
    LocalGrid,
    ProtocolError,
    SecureSumWorkflow,
    contribute,
    secure_sum_mod,
    with_fedchi2,
)
from fedchi2_flwr.research import run_unmasked
from simulations.common import Counts, Numbers, Options, run_as_script

KINDS = "drop", "delay", "duplicate", "replay", "truncate", "flip"
STUDIES: dict[str, Numbers] = {
    "exact": {"method": "exact"},
    "table": {"method": "table"},
    "sketch": {"method": "sketch", "encoding_size": 4, "seed": 1},
    "paper": {"method": "paper", "encoding_size": 4, "seed": 1},
    "min_cell": {"method": "table", "min_cell": 5},
    "stratified": {"stratify_by_site": True},
    "epsilon": {"epsilon": 50, "simulations": 199},
    "sum": {},
}
# No two sets of clients have the same number of records.
TABLES = (
    np.random.default_rng(0)
    .multinomial(4000 + 100 * 2 ** np.arange(6), np.arange(20, 32) / 306)
    .reshape(6, 3, 4)
)
_EXCHANGES = {"table": 4, "exact": 5, "paper": 6, "sketch": 7}
_SUM, _TIMEOUT, _MOST_PULLS = "query.sum", 0.015, 1000


class HangError(Exception):
    """The server kept asking."""


class Clients(ClientApp):
    """Clients that hold `tables`. Every message reaches them through `network`."""

    def __init__(self, tables: Counts, network: Mod) -> None:
        super().__init__()
        self._network, app = network, ClientApp()

        @app.query("sum", mods=[secure_sum_mod])
        def add(message: Message, context: Context) -> Message:
            contribute(tables[context.node_id])
            return Message(RecordDict(), reply_to=message)

        self._app = with_fedchi2(app, lambda node: FedChi2Client(lambda: tables[node.node_id]))

    def __call__(self, message: Message, context: Context) -> Message:
        return self._network(message, context, self._app)


class FaultyGrid(LocalGrid):
    """Spoils each message, in either direction, with a given chance.

    `seen` holds earlier messages to replay, those of other runs too.
    """

    def __init__(self, seed: int, seen: dict[bool, list[RecordDict]]) -> None:
        super().__init__(Clients(TABLES, self._between), len(TABLES))
        self._rng, self._seen = np.random.default_rng(seed), seen
        self._kinds = KINDS if seed % 3 == 0 else (KINDS[self._rng.integers(len(KINDS))],)
        self._chance = self._rng.choice([0.01, 0.03, 0.1])
        self._late: list[Message] = []
        self._pulls = 0
        self.faults = Counter[str]()

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        self._pulls += 1
        if self._pulls > _MOST_PULLS:
            raise HangError
        due, self._late = [*self._late, *super().pull_messages(message_ids)], []
        for reply in due:
            kind = self._fault("drop", "delay", "duplicate")
            # A delayed reply comes with a later pull, which may be that of a later exchange.
            if kind == "delay":
                self._late.append(reply)
            elif kind != "drop":
                yield from [reply] * (2 if kind == "duplicate" else 1)

    def _between(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        kind = self._fault("drop", "duplicate")
        if kind == "drop":
            return Message(Error(0, "lost"), reply_to=message)
        message.content = self._spoiled(message.content, is_reply=False)
        if kind == "duplicate":
            call_next(message, context)
        reply = call_next(message, context)
        if reply.has_content():
            reply.content = self._spoiled(reply.content, is_reply=True)
        return reply

    def _spoiled(self, content: RecordDict, is_reply: bool) -> RecordDict:
        seen, kind = self._seen[is_reply], self._fault("replay", "truncate", "flip")
        seen[:] = [*seen[-200:], content]
        if kind == "replay":
            # A recent message is the likeliest to have the right type and length.
            return seen[
                -min(1 + int(self._rng.geometric(self._rng.choice([0.3, 0.02]))), len(seen))
            ]
        if kind is None:
            return content
        ((name, record),) = content.config_records.items()
        key = str(self._rng.choice([k for k, v in record.items() if isinstance(v, bytes) and v]))
        data = bytearray(record[key])  # type: ignore[arg-type]
        place = self._rng.integers(len(data))
        if kind == "flip":
            data[place] ^= 1 << int(self._rng.integers(8))
        kept = bytes(data if kind == "flip" else data[:place])
        return RecordDict({name: ConfigRecord({**record, key: kept})})

    def _fault(self, *kinds: str) -> str | None:
        possible = [kind for kind in kinds if kind in self._kinds]
        if not possible or self._rng.random() >= self._chance:
            return None
        kind = possible[self._rng.integers(len(possible))]
        self.faults[kind] += 1
        return kind


def _subsets(clients: Iterable[int]) -> Iterator[list[int]]:
    everyone = list(clients)
    for size in range(len(everyone), 3, -1):
        yield from map(list, combinations(everyone, size))


def is_right(name: str, result: Any) -> bool:
    """A result is right if it is that of the clients that it says it covers."""
    for first in _subsets(range(len(TABLES))):
        pooled = TABLES[first].sum(axis=0)
        if abs(pooled.sum(axis=1) - result.marginals[0].totals).max() > (
            10 if name == "epsilon" else 0
        ):
            continue
        if name not in ("sketch", "paper", "stratified"):
            truth, margin = (
                stats.chi2_contingency(pooled).statistic,
                1 if name == "epsilon" else 1e-3,
            )
            is_close = abs(result.statistic - truth) < margin
            return bool(is_close and len(first) == result.clients_finished)
        for last in _subsets(range(len(first))):
            if len(last) == result.clients_finished:
                lost = set(range(len(first))) - set(last)
                clean = run_unmasked(TABLES[first], lost, **STUDIES[name])
                if np.allclose(
                    (result.statistic, result.pvalue), (clean.statistic, clean.pvalue), 1e-2, 1e-2
                ):
                    return True
    return False


def _outcome(name: str, grid: LocalGrid) -> str:
    sites: Numbers = {"clients": len(TABLES), "timeout": _TIMEOUT}
    try:
        if name == "sum":
            total = SecureSumWorkflow(**sites).sum(grid, _SUM, length=12, bound=10**6)
            right = (total.values == TABLES[list(total.clients)].sum(axis=0).ravel()).all()
        else:
            result = FedChi2Strategy(shape=(3, 4), **sites, **STUDIES[name]).start(grid)
            right = is_right(name, result)
    except ProtocolError:
        return "named failure"
    except HangError:
        return "hang"
    except Exception:
        return "traceback"
    return "right" if right else "wrong"


def schedules(seeds: Iterable[int]) -> Numbers:
    seen: dict[bool, list[RecordDict]] = {False: [], True: []}
    outcomes = Counter(dict.fromkeys(("right", "named failure", "wrong", "traceback", "hang"), 0))
    faults, bad = Counter[str](), []
    for seed in seeds:
        # Runs of one study follow each other, so that replays from the run before can fit.
        name = list(STUDIES)[seed // 5 % len(STUDIES)]
        grid = FaultyGrid(seed, seen)
        outcomes[outcome := _outcome(name, grid)] += 1
        faults += grid.faults
        if outcome not in ("right", "named failure"):
            bad.append(f"{seed}, {name}: {outcome}")
    return {"outcomes": dict(outcomes), "faults": dict(faults), "bad seeds": bad}


def _finishes(tables: Counts, method: str, gone: set[int], exchange: int) -> bool:
    """Clients that are not asked in that exchange are missed at the next one that needs them."""
    reports: list[Any] = []

    def network(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if context.node_id in gone and reports[-1].exchange >= exchange:
            return Message(Error(0, "gone"), reply_to=message)
        return call_next(message, context)

    settings: Numbers = {"shape": tables.shape[1:], "clients": len(tables)} | STUDIES[method]
    try:
        result = FedChi2Strategy(progress=reports.append, **settings).start(
            LocalGrid(Clients(tables, network), len(tables))
        )
    except ProtocolError:
        return False
    return result.clients_finished in (len(tables), len(tables) - len(gone))


def finishing(clients: int, method: str, runs: int) -> dict[int, float]:
    """Return, for each exchange, the share of runs that finish if a third of the clients go."""
    rng = np.random.default_rng(0)
    tables = rng.poisson(20, (clients, 3, 4))
    thirds = [set(rng.choice(clients, clients // 3, False).tolist()) for _ in range(runs)]
    return {
        exchange: sum(_finishes(tables, method, gone, exchange) for gone in thirds) / runs
        for exchange in range(1, _EXCHANGES[method] + 1)
    }


def run(options: Options) -> Numbers:
    sizes = {10: options.size(200, 1)} | ({} if options.quick else {100: 30})
    return schedules(range(options.size(10_000, 8))) | {
        f"{method}, {clients} clients, {runs} runs": finishing(clients, method, runs)
        for clients, runs in sizes.items()
        for method in ("exact", "sketch")
    }


if __name__ == "__main__":
    run_as_script(run, __doc__)
