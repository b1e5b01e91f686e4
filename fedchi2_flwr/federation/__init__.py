"""A federation in which nobody trusts the server: its files, approvals and protocol. No Flower."""
