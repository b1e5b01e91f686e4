"""Measure speed and scale. Writes benchmarks.json. Needs the extras `dev` and `benchmarks`."""

from functools import partial

from simulations.benchmarks import (
    baseline,
    commands,
    deployment,
    encoding,
    encryption,
    fleets,
    long_log,
    models,
    mpc,
    network,
    phone,
    reading,
    scale,
    secure_sum,
    survival,
    training,
)
from simulations.common import Experiment, run_parts

PARTS: dict[str, Experiment] = {
    "secure-sum": secure_sum.in_process,
    "secure-sum-ray": secure_sum.on_ray,
    "training": training.run,
    "training-memory": training.memory,
    "encoding": encoding.against_dense,
    "masking": encoding.masking,
    "mpyc": mpc.run,
    "log-rank": survival.run,
    "wide-screen": partial(baseline.part, "wide-screen"),
    "adult-screen": partial(baseline.part, "adult-screen"),
    "reuters": partial(baseline.part, "reuters"),
    "many-clients": partial(baseline.part, "many-clients"),
    "reading": reading.run,
    "table1": commands.table1,
    "screen": commands.screen,
    "model-scale": models.scale,
    "paillier": encryption.run,
    "phone": phone.run,
    "fleets": fleets.run,
    "deployment": deployment.run,
    "network": network.run,
    "long-log": long_log.run,
    "clients": scale.clients,
    "cells": scale.cells,
    "flwr-run": scale.through_flwr_run,
}

if __name__ == "__main__":
    run_parts(PARTS, "benchmarks.json", __doc__)
