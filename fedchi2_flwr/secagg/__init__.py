"""The cryptography: adding up the sites' values, and opening only part of the total.

Nothing here touches a network, a clock or a file, and nothing knows any statistics. Read it in
this order:

- `primitives` and `vectors`: keys, boxes and masks.
- `sum_client` and `sum_server`: the secure sum for clients that can drop out, with `graph` and
  `shamir`. A federation's sum, in which every site finishes, needs only the masks.
- `sealing`: how a few sites, the keepers, leave part of the total masked.
- `range_check`: how keepers find its small counts.
- `squaring` and `rounding`: how they open a sum of its squares.
- `keeper_steps` and `keeper`: the order of that work, and one keeper's way through it.

`docs/internals/security.md` argues that this is safe, and `docs/internals/wire-format.md` gives
the bytes.
"""
