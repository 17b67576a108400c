"""The conformance suite of tests/native, on the real driver."""

from support import build_native, native_cases, run

from torch_pool._loader.compiler import find_cuda_headers


def test_the_real_driver_behaves_as_the_simulated_one():
    binary = build_native("cuda", f"CUDA_INCLUDE={find_cuda_headers()[0]}")
    assert run(binary, *native_cases("conformance_test.cpp")).stdout == ""
