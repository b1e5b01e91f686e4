"""A calculator for sealed arrays of real numbers, with which keepers work out an answer unseen.

An analysis is a *program*: a generator that asks the sites for a `Sum`, and then the keepers for a
`Stage` of arithmetic on it, as often as it needs. This one opens a mean to the nearest eighth, but
only if it has at least five values:

>>> from fedchi2_flwr.secagg.calculator.plain_run import run_in_clear
>>> from fedchi2_flwr.secagg.calculator.program import Part, Stage, Sum
>>> from fedchi2_flwr.secagg.calculator.routines import reciprocal
>>> def mean():
...     parts = {"n": Part((), limit=100), "total": Part((), limit=1e4, resolution=1e-9)}
...     totals = Sum(parts, lambda values: {"n": len(values), "total": sum(values)})
...     yield totals
...     stage = Stage()
...     has_enough = stage.check(totals["n"], low=4.5, high=1000)
...     quotient = totals["total"] * reciprocal(totals["n"], low=5, high=1000)
...     answer = stage.open_nearest(quotient, step=1 / 8, limit=1e4, only_if=[has_enough])
...     yield stage
...     return float(answer.values)
>>> run_in_clear(mean, sites=[[1, 2], [3, 4, 6], [7]])
3.875
>>> run_in_clear(mean, sites=[[1], [3, 4], [7]])
nan

A program never holds a value. It only describes the work, so the server and every site run it too,
and all agree on what comes next. Read the modules in this order:

=================  ==========================================================================
`sealed_array`     The expressions that a program writes.
`program`          Sums, stages, and what a stage opens.
`routines`         Reciprocals, inverses and other work that several programs share.
`plain_run`        A program on plain numbers, as its reference.
`calculation`      Where a study's programs stand, given all that was opened.
`schedule`         Which exchange does what.
`ring`             How a number is split between two keepers, and the bounds on its error.
`lookup`           The one comparison behind every check and every rounding.
`workings`         One keeper's way through a stage, and the server's.
=================  ==========================================================================

`docs/internals/calculator.md` argues that nothing shows but what a program opens.
"""
