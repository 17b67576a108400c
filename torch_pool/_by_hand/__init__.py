"""Memory without tensors: pointers, fixed pools, streams, and views for other libraries."""
