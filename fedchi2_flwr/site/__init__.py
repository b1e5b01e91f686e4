"""A site's own side: its records as counts, its policy, its log, and its answers. No Flower."""
