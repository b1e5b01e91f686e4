"""Tables, projections, p-values and results. No I/O.

Clients import `tables`, `randomness`, `sketch` and `stable`, so those stay free of SciPy.
"""
