"""Measure speed and scale. Writes benchmarks.json. Needs the extras `dev` and `benchmarks`."""

from simulations.benchmarks import (
    baseline,
    deployment,
    encoding,
    encryption,
    mpc,
    phone,
    reading,
    scale,
    secure_sum,
    training,
)
from simulations.common import run_parts

PARTS = {
    "secure-sum": secure_sum.in_process,
    "secure-sum-ray": secure_sum.on_ray,
    "training": training.run,
    "training-memory": training.memory,
    "encoding": encoding.against_dense,
    "masking": encoding.masking,
    "mpyc": mpc.run,
    "wide-screen": baseline.wide,
    "adult-screen": baseline.adult,
    "reuters": baseline.reuters,
    "many-clients": baseline.clients,
    "reading": reading.run,
    "paillier": encryption.run,
    "phone": phone.run,
    "deployment": deployment.run,
    "clients": scale.clients,
    "cells": scale.cells,
    "flwr-run": scale.through_flwr_run,
}

if __name__ == "__main__":
    run_parts(PARTS, "benchmarks.json", __doc__)
