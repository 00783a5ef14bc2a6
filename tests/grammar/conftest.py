import sys

import pytest

from modules.isolation.channel import RECURSION_LIMIT


@pytest.fixture(autouse=True)
def _recursion_limit_of_a_sandbox():
    """These tests compile in this process what the server compiles in a child."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(RECURSION_LIMIT)
    yield
    sys.setrecursionlimit(limit)
