"""pytest finds this through the package's entry point."""

from collections.abc import Iterator

import pytest

from tidegate import testing


@pytest.fixture
def sandbox() -> Iterator[testing.Sandbox]:
    """Every Tidegate limiter counts in fresh memory, on a manual clock, for this test."""
    with testing.sandbox() as box:
        yield box
