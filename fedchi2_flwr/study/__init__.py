"""What an analyst can ask for: variables, tables, settings and study files."""
