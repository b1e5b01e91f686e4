"""FedAvg and its weighted variants: in clear, masked, or under Paillier encryption.

Where to start reading:

- The server. `strategies` has the public classes. `secure_rounds` puts a secure mean between a
  strategy's messages and its replies, and `secure_means` obtains that mean, through `masked` or
  `encrypted`. `own_loop` serves a strategy with its own `start`, and `patient_grid` limits the wait
  for nodes. `step`, `learned` and `result` say what happened.
- The client. `wrapping` wraps a ClientApp and sorts its messages, by the names in `addressing`.
  `trainer` obeys orders, `weighing` finds its weight, `same_message` hashes what it was sent, and
  `paillier_keys` holds its Paillier key.
- Between them. `orders` are what the server asks. `averaging` lays a reply out as the 64-bit words
  that are summed, with the help of `codes`, `metrics` and `outline`.

`docs/training.md` says what the server learns, and "Training" in `docs/internals/protocol.md` gives
the exchanges of a masked run.
"""
