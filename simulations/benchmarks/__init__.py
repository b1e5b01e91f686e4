"""Speed and scale, each against a peer measured in the same run."""
