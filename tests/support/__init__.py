"""What several test files share. A test file imports from here, and never from another."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
