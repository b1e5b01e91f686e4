"""A federation's traffic through a stock SuperLink, with no app bundle fetched or launched.

A stock SuperNode runs whatever code its SuperLink sends. A federation's site must run only what its
operator installed, so it uses the SuperLink as a mailbox and nothing more:

    analyst's process    <->    coordinator's SuperLink    <->    each site's node
    `link_transport`            `superlink`                       `site_service`

Flower passes messages only within a run. So the analyst starts a run of an app that has no code,
and takes the place of its ServerApp. A site's node speaks to the SuperLink as a SuperNode would.

`analyst` holds the public `Federation`, `empty_run` its run, and `superlink_client` what all three
parties need. A message travels as `pieces`, inside Flower's `packets`, and `pacing` says when.

To this package a message is just bytes: `fedchi2_flwr.federation` makes and checks them. Flower
1.42 has no public interface for any of this, so the calls come from `flower.internals`.

`route` finds the proxy, and `link_clock` the SuperLink's time. `obstacles` words a failed request,
and `diagnosis` tries each step in turn, with the `serving_label` that the coordinator writes.
The SuperLink runs on a `tether`, and writes to `superlink_log`.
"""
