"""Tests on data that are all in this process, with real masking between the virtual clients."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp
from msgspec import structs
from numpy.typing import ArrayLike

from fedchi2_flwr.data.counting import RecordSource, wanted_by
from fedchi2_flwr.data.reader import read
from fedchi2_flwr.data.records import Reading, Wanted
from fedchi2_flwr.data.survey import check_sites, with_default_columns
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower.client import FedChi2Client, client_of
from fedchi2_flwr.flower.faults import LAST_UPLOAD, faults_mod
from fedchi2_flwr.flower.local_grid import LocalGrid
from fedchi2_flwr.flower.mod import secure_sum_mod
from fedchi2_flwr.flower.strategy import FedChi2Strategy, split_settings
from fedchi2_flwr.flower.workflow import Federation
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.protocol.analyses.subject import subject_of
from fedchi2_flwr.protocol.study import parse
from fedchi2_flwr.stats.results import BatchResult, Chi2Result
from fedchi2_flwr.stats.tables import Counts, as_counts


def chi2_contingency(
    tables: Iterable[ArrayLike],
    method: str = "auto",
    encoding_size: int = 1024,
    correction: bool = True,
    pvalue: str = "auto",
    dropped: Iterable[int] = (),
    epsilon: float | None = None,
    delta: float = 1e-6,
    seed: int | None = None,
    **settings: Any,
) -> Chi2Result:
    """Test independence in the sum of the clients' tables, without pooling them.

    Pearson's statistic is Σ (observed - expected)² / expected. Its p-value assumes independent
    records; where the expected counts are too small for the χ² approximation, it is simulated.

    Parameters
    ----------
    tables
        One 2-D array of counts per client, all of one shape. At least three.
    method
        "exact" equals SciPy and shows the server the marginals and the statistic. "sketch"
        estimates it from a short upload. "table" shows the server the pooled table. "paper" is
        Algorithm 2 of "Fed-χ²: Secure Federated Correlation Test", with its faults. "auto" is
        "exact", or "sketch" for a table too large for `upload_budget`.
    encoding_size
        How many numbers "sketch" and "paper" upload.
    correction
        Apply Yates' correction at one degree of freedom, as SciPy and R do.
    pvalue
        "asymptotic", "monte-carlo", or "auto" to simulate when Cochran's rule fails.
    dropped
        Indices of clients that vanish before their last upload.
    epsilon, delta
        Protect each record by differential privacy.
    seed
        Fixes the sketch and the simulation. Keys, masks and noise never depend on it.
    **settings
        Any other setting in `docs/reference.md`, such as `marginals` or `resolution`.

    Examples
    --------
    >>> tables = [[[8, 3], [4, 7]], [[7, 4], [2, 6]], [[5, 3], [4, 7]]]
    >>> result = chi2_contingency(tables)
    >>> round(result.statistic, 4), round(result.pvalue, 4), result.dof
    (5.4, 0.0201, 1)
    """
    arrays = client_arrays(tables, dimensions=2)
    settings.update(method=method, encoding_size=encoding_size, correction=correction)
    settings.update(pvalue=pvalue, epsilon=epsilon, delta=delta, seed=seed)
    result: Chi2Result = run_arrays(arrays, dropped, settings)
    return result


def chisquare(
    counts: Iterable[ArrayLike],
    expected: ArrayLike | Mapping[str, ArrayLike] | None = None,
    *,
    dropped: Iterable[int] = (),
    **settings: Any,
) -> Any:
    """Test whether the sum of the clients' histograms follows a distribution, under seal.

    Parameters
    ----------
    counts
        One 1-D array of counts per client.
    expected
        Positive counts or shares, one per level; uniform by default. For many distributions at
        once, pass a 2-D array or a dict by name, and get a `BatchResult`.
    dropped, **settings
        As for `chi2_contingency`. The methods are "exact" and "table".

    Examples
    --------
    >>> result = chisquare([[10, 20, 5], [10, 20, 5], [10, 10, 10]], [0.25, 0.5, 0.25])
    >>> round(result.statistic, 3), result.dof
    (2.0, 2)
    """
    settings.update(analysis="fit", expected={} if expected is None else expected)
    return run_arrays(client_arrays(counts, dimensions=1), dropped, settings)


def compare_sites(
    class_counts: Iterable[ArrayLike], *, dropped: Iterable[int] = (), **settings: Any
) -> Chi2Result:
    """Test whether the sites differ in their class shares, without showing any site's histogram.

    This is Pearson's test on the table of site × class, without Yates' correction.

    Examples
    --------
    >>> round(compare_sites([[30, 10], [20, 20], [10, 30]]).statistic, 3)
    20.0
    """
    arrays = client_arrays(class_counts, dimensions=1)
    result: Chi2Result = run_arrays(arrays, dropped, {**settings, "analysis": "heterogeneity"})
    return result


def screen(
    stacks: Iterable[ArrayLike], *, dropped: Iterable[int] = (), **settings: Any
) -> BatchResult:
    """Test many tables of one shape in the exchanges of one, and adjust the p-values.

    To screen the columns of files or DataFrames, use `run_study(sites, analysis="screen")`.

    Parameters
    ----------
    stacks
        One 3-D array per client: tables, rows, columns.
    dropped, **settings
        As for `chi2_contingency`, and `adjust` ("bh" or "holm") and `alpha`.

    Examples
    --------
    >>> stack = [[[10, 10], [10, 10]], [[18, 2], [3, 17]]]
    >>> [test.rejected for test in screen([stack, stack, stack]).tests]
    [False, True]
    """
    arrays = client_arrays(stacks, dimensions=3)
    result: BatchResult = run_arrays(arrays, dropped, {**settings, "analysis": "screen"})
    return result


def run_study(
    sites: Iterable[object],
    study: str | os.PathLike[str] | None = None,
    *,
    dropped: Iterable[int] = (),
    **settings: Any,
) -> Any:
    """Run a study on each site's records, in this process and with real masking.

    Parameters
    ----------
    sites
        For each site a path, a pandas or Polars DataFrame, or a dict of columns.
    study
        Path of a study file. Keywords win over it.
    **settings
        `x` and `y`, and any other setting in `docs/reference.md`, also those for reading files.

    Examples
    --------
    >>> site = {"smokes": ["yes", "no"] * 20, "coughs": ["yes", "no", "no", "no"] * 10}
    >>> run_study([site, site, site], x="smokes", y="coughs").n
    120
    """
    if isinstance(sites, str | os.PathLike) or hasattr(sites, "columns") or hasattr(sites, "keys"):
        raise InputError("pass a list with one path or DataFrame per site")
    reading = parse(
        Reading, {k: settings.pop(k) for k in Reading.__struct_fields__ if k in settings}
    )
    progress = settings.pop("progress", None)
    parsed, federation = split_settings(study, settings)
    sites = list(sites)
    parsed, notes = with_default_columns(parsed, (read(site, Wanted(), reading) for site in sites))
    wanted = wanted_by(subject_of(parsed).question())
    loaded = [read(site, wanted, reading) for site in sites]
    notes += check_sites(loaded, parsed)
    clients = [client_of(RecordSource.holding(records)) for records in loaded]
    settings = structs.asdict(parsed) | structs.asdict(federation) | {"progress": progress}
    result = run_clients(clients, leaving_at_last_upload(dropped), settings)
    return replace(result, warnings=(*notes, *result.warnings))


def client_arrays(arrays: Iterable[ArrayLike], dimensions: int) -> list[Counts]:
    """Check every client's counts here, where an error may say whose they are."""
    if not isinstance(arrays, Iterable):
        raise InputError("pass one array of counts per client")
    checked: list[Counts] = []
    labels = set()
    for client, array in enumerate(arrays):
        try:
            checked.append(as_counts(array))
        except InputError as error:
            raise InputError(f"client {client}: {error}") from None
        shape = checked[-1].shape
        if len(shape) != dimensions:
            raise InputError(
                f"pass one {dimensions}-D array of counts per client; client {client} has "
                f"{len(shape)} dimension(s)"
            )
        if shape != checked[0].shape:
            raise InputError(
                f"all clients' counts need the same shape, but client 0 has {checked[0].shape} "
                f"and client {client} has {shape}"
            )
        if hasattr(array, "axes"):
            labels.add(tuple(map(tuple, array.axes)))
    if len(labels) > 1:
        raise InputError("the clients' tables have different labels; reindex them to one order")
    return checked


def run_arrays(arrays: Sequence[Counts], dropped: Iterable[int], settings: dict[str, Any]) -> Any:
    clients = [FedChi2Client(partial(np.asarray, array)) for array in arrays]
    shape = arrays[0].shape if arrays else None
    return run_clients(clients, leaving_at_last_upload(dropped), {**settings, "shape": shape})


def leaving_at_last_upload(dropped: Iterable[int]) -> dict[int, str]:
    indices = list(dropped) if isinstance(dropped, Iterable) else [None]
    if not all(isinstance(i, int | np.integer) and not isinstance(i, bool) for i in indices):
        raise InputError("dropped must list the indices of clients")
    return dict.fromkeys(indices, LAST_UPLOAD)


def run_clients(
    clients: Sequence[FedChi2Client],
    leaving: Mapping[int, str],
    settings: Mapping[str, Any],
    kind: type[FedChi2Strategy] = FedChi2Strategy,
) -> Any:
    if len(clients) < MIN_CLIENTS:
        raise InputError(f"a secure sum needs at least {MIN_CLIENTS} clients; got {len(clients)}")
    strategy = kind(**{**settings, "clients": len(clients)})
    check_participation(len(clients), leaving, strategy.federation)

    def client_fn(context: Context) -> Client:
        return clients[context.node_id].to_client()

    app = ClientApp(client_fn, mods=[faults_mod(leaving), secure_sum_mod])
    return strategy.start(LocalGrid(app, len(clients)))


def check_participation(clients: int, leaving: Iterable[int], federation: Federation) -> None:
    """Refuse a simulation that is bound to fail."""
    quorum, lost = federation.quorum(clients), set(leaving)
    if not lost <= set(range(clients)):
        raise InputError(f"dropped must list indices from 0 to {clients - 1}")
    if clients - len(lost) < quorum.fewest:
        raise InputError(
            f"too many dropouts: {len(lost)} of {clients} clients leave, but at least "
            f"{quorum.fewest} must finish (max_dropout={federation.max_dropout:.3g}, "
            f"min_clients={federation.min_clients})"
        )
