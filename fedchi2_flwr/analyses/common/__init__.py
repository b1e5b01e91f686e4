"""What the analyses share: their base class, their settings, and the inference from a table."""
