"""What stands between the total of a secure sum and the server.

Masking always hides each site's own upload. A protection limits what the *total* shows:

============  ======================================================================================
`open_sum`    Nothing more. The server sees the total.
`sealed`      The total stays hidden, and the keepers open a statistic of it.
`suppressed`  The total stays hidden until the keepers have withheld its small counts.
`calculated`  Every total stays hidden, and the keepers open only what a program computes from them.
`blurred`     Each site adds slight noise, so that a fraction's digits do not identify its table.
`noisy`       Each site adds a share of the noise that differential privacy needs.
============  ======================================================================================

Each has a class that wraps a summand, and a base class that lists what it needs of that summand.
"""
