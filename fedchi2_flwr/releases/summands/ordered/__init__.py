"""Answers that rest on the order of values: quantiles, rank tests and survival curves.

Ranks and risk sets follow from a histogram, which stays sealed. Each is a program for
`secagg.calculator`.

==================  =========================================================================
`fine_classes`      The rough facts that are opened to choose the histogram's classes.
`class_edges`       The classes that follow from those facts, and how precise they are.
==================  =========================================================================

`docs/internals/calculator.md` says what each opened number reveals.
"""
