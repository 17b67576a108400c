"""Runs the C++ tests in tests/native, on the simulated device."""

import functools

from support import build_native, native_cases, run

built = functools.cache(build_native)


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("--sanitize"):
        threaded = [name for name in native_cases() if name.startswith("threads_")]
        cases = [("address", name) for name in native_cases()]
        cases += [("thread", name) for name in threaded + native_cases("sharing_test.cpp")]
    else:
        cases = [("plain", name) for name in native_cases()]
    metafunc.parametrize(("variant", "name"), cases)


def test_native(variant, name, request):
    is_sweep = "random_job_survives_each" in name
    if variant == "plain" and is_sweep:
        request.getfixturevalue("slow")
    # Noting where each block was allocated only adds to a report, and takes a fifth of the time.
    env = {"ASAN_OPTIONS": "malloc_context_size=0"} if is_sweep else {}
    result = run(built(variant), name, check=False, env=env)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
