"""The largest batch that fits, from steps at two sizes."""

from collections import Counter
from collections.abc import Mapping

from torch_pool._core.sizes import parse_limit
from torch_pool._peaks.peak import Peak
from torch_pool._peaks.step import Step


def largest_batch(peaks: Mapping[int, Peak], capacity: int | str | None = None) -> int:
    """`peaks` has the same step at two batch sizes. Zero if not even a batch of one fits.

    `capacity` is the memory for tensors: by default, what this process can have of the GPU now.
    """
    if len(peaks) != 2:
        raise ValueError(
            f"give the peaks of two batch sizes, as in {{2: a, 4: b}}, not {len(peaks)}"
        )
    (small, first), (large, second) = sorted(peaks.items())
    if first.ran_out or second.ran_out:
        raise ValueError("a step that ran out of memory does not show what its batch needs")
    room = _room(first.device, capacity)
    lows, highs = _highs_of(first._step), _highs_of(second._step)
    # The peak of a larger batch may be elsewhere, so each place gets a straight line of its own.
    pairs = [(lows[place], highs[place]) for place in lows.keys() & highs.keys()]
    if any(low > room for low, high in pairs if high <= low):
        return 0
    bounds = [
        small + (room - low) * (large - small) // (high - low) for low, high in pairs if high > low
    ]
    if not bounds:
        raise ValueError(f"a batch of {large} needed no more memory than one of {small}")
    return max(0, min(bounds))


def _highs_of(step: Step) -> dict[object, int]:
    """What was live after each allocation, by its place and the number of that visit."""
    visits: Counter[object] = Counter()
    highs: dict[object, int] = {}
    for block in step.made:
        place = block.made.phase, block.made.operator, block.maker, len(block.shape)
        visits[place] += 1
        highs[place, visits[place]] = step.live[block.born]
    return highs


def _room(device: str, capacity: int | str | None) -> int:
    import torch

    size = None if capacity is None else parse_limit(capacity)
    if size is not None and not size.share:
        return size.bytes
    if not device.startswith("GPU "):
        raise ValueError(f"give the capacity of {device} as a size, such as 16GiB")
    index = int(device.removeprefix("GPU "))
    free, total = torch.cuda.mem_get_info(index)
    if size is not None:
        return size.of(total)
    allowed = int(torch.cuda.get_per_process_memory_fraction(index) * total)
    return min(allowed, free + torch.cuda.memory_reserved(index))
