"""Absolute paths into the repository, for tests that run in a temporary working directory."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
FIXTURE_DIRECTORY = PROJECT_ROOT / "tests" / "fixtures"
