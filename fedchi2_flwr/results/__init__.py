"""Results: their values, their stored formats, and their text and HTML."""
