"""Making torch_pool the allocator of PyTorch."""
