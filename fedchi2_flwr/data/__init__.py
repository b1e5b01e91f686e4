"""A site's own things: its files as counts, its policy and its log."""
