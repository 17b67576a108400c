"""A Triton kernel with a wrong mask. Needs a GPU.

python examples/find_an_overrun.py                        # seems to work
TORCH_POOL=debug=on python examples/find_an_overrun.py    # names the bug
"""

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def add_one_kernel(source: tl.tensor, target: tl.tensor, count: tl.tensor) -> None:
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    mask = at <= count  # It should be `<`.
    tl.store(target + at, tl.load(source + at, mask) + 1, mask)


def add_one(source: torch.Tensor) -> torch.Tensor:
    target = torch.empty_like(source)
    add_one_kernel[(triton.cdiv(len(source), 256),)](source, target, len(source))
    return target


print(add_one(torch.ones(1000, device="cuda")).sum().item())
