"""The adapter to Flower. It carries the protocols' messages, and computes no statistics.

A study reaches its sites in one of two ways. As a Flower app, a ServerApp talks to ClientApps over
a `Grid`, and the modules here do that. In a federation, sites run no app at all: see `link`.

The server's side
    `strategy` runs a study, and `workflow` another app's own sums. Both send their messages
    through `grid_transport`.
A client's side
    `mod` answers the protocol's messages. It gets the site's data from `client`, or from another
    app's handler, by way of `handover`. `saved_state` keeps its secrets between two messages,
    and `nodes` tells a real node from a simulated one.
Both sides
    `envelope` puts a protocol message inside one of Flower's.
The bundled app, for `flwr run`
    `server_app` and `client_app` are its two halves. `run_config` says what they are to do, and
    `run_log` brings the result back. `simulated_failures` makes virtual clients drop out.
Modelled devices
    `fleet` measures each virtual client, and `fleet_grid` charges that to a simulated clock.
    `fleet_accounts` records who counted in each round, and `fleet_study` runs a study on them.
Starting a study
    `prepared_study` checks it, and hands it to one of the `launchers`. These start Flower's
    programs with `processes`, or stay `in_process`, on the `local_grid`.

Flower's private names are all imported in `internals`.
"""
