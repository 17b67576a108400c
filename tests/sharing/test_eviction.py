"""Real processes, whose CPU tensors live in the pools of one simulated device."""

from eviction_cases import *  # noqa: F403
