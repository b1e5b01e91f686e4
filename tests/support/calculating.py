"""A program run by three real keepers, on a really sealed sum, without a protocol around it."""

import os
from itertools import combinations

import numpy as np

from fedchi2_flwr.secagg import sealing, wide
from fedchi2_flwr.secagg.calculator.calculation import Calculation, outcomes
from fedchi2_flwr.secagg.calculator.workings import calculate, take_exchange
from fedchi2_flwr.secagg.vectors import Vectors

TRIO = A, B, C = 7, 3, 5


def dealt_secrets():
    channels = {frozenset(pair): os.urandom(32) for pair in combinations(TRIO, 2)}
    dealt = {
        me: sealing.deal(me, b"salt", {k: channels[frozenset((me, k))] for k in TRIO if k != me})
        for me in TRIO
    }
    return {
        me: sealing.accept(dealt[me][0], {k: dealt[k][1][me] for k in TRIO if k != me})
        for me in TRIO
    }


class Keepers:
    """`alter` can change an instruction on its way: it gets the exchange, the keeper and that."""

    def __init__(self, alter=lambda exchange, me, instruction: instruction):
        self.secrets = dealt_secrets()
        self.workings = dict.fromkeys(TRIO)
        self.exchanges = 0
        self._alter = alter

    def run(self, start, sites):
        openings = ()
        while (done := outcomes([start], openings)) is None:
            openings = self._sum(Calculation([start], openings), sites)
        return done[0]

    def _sum(self, calculation, sites):
        index = calculation.number
        z = wide.zeros(calculation.length)
        for site in sites:
            wide.add_to(z, calculation.upload(site))
        for secrets in self.secrets.values():
            wide.add_to(z, sealing.own_parts(secrets, index, calculation.length))

        def ask(instructions):
            replies = {}
            for me, instruction in instructions.items():
                seal = sealing.Seal(self.secrets[me], index, tuple(sorted(TRIO)))
                sent = self._alter(self.exchanges, me, instruction)
                self.workings[me], replies[me] = take_exchange(
                    seal, self.workings[me], calculation, calculation.length, sent
                )
            self.exchanges += 1
            return replies

        return calculate(calculation, Vectors(np.zeros(0, np.uint64), z), TRIO, ask)
