"""Real processes, whose CPU tensors live in the pools of one simulated device."""

import pytest
from eviction_cases import *  # noqa: F403


@pytest.fixture(autouse=True)
def _mostly_slow(request):
    if "idle_servers" not in request.node.name:
        request.getfixturevalue("slow")
