"""GPU tracing cannot be turned off again, so it gets a process of its own."""

import torch
from torch.cuda import _gpu_trace

import torch_pool

torch_pool.enable()
torch._C._activate_gpu_trace()
heard = []
_gpu_trace.register_callback_for_memory_allocation(heard.append)
_gpu_trace.register_callback_for_memory_deallocation(heard.append)
address = torch.empty(1000, device="cuda").data_ptr()
print(heard == [address, address])
