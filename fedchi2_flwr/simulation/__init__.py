"""Virtual sites: their records, which of them fail, and checks made before they run."""
