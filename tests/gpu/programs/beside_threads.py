"""Ordinary jobs with threads and many objects, under default settings. It runs the one named."""

import collections
import sys
import threading
import warnings

import torch

import torch_pool

MIB = 1 << 20
Sample = collections.namedtuple("Sample", "image label")


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def searches_from_now_on():
    """A list that gets an entry at each search of Python's objects, also one from C++."""
    searches = []
    events = ("gc.get_objects", "gc.get_referents", "gc.get_referrers")
    sys.addaudithook(lambda event, _: searches.append(event) if event in events else None)
    return searches


def stepper():
    weight = torch.nn.Parameter(torch.ones(8, device="cuda"))
    weight.grad = torch.ones_like(weight)
    return torch.optim.SGD([weight], lr=0.1)


def check_one_warning_and_no_search(job):
    optimizer = stepper()
    searches = searches_from_now_on()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        job(optimizer)
    about_growth = [str(each.message) for each in heard if "has grown by" in str(each.message)]
    assert len(about_growth) == 1, [str(each.message) for each in heard]
    assert searches == []
    torch_pool.explain()
    assert searches, "the hook does not see a search"


def growth_check_beside_a_data_loader():
    """PyTorch's own thread builds a tuple as it pins each batch."""

    def job(optimizer):
        sample = Sample(torch.ones(MIB).share_memory_(), torch.ones(64).share_memory_())
        options = {"batch_size": None, "num_workers": 2, "pin_memory": True}
        loader = torch.utils.data.DataLoader(
            [sample] * 260, multiprocessing_context="fork", **options
        )
        kept = []
        for batch in loader:
            assert batch.image.is_pinned()
            kept.append(take(8 * MIB))
            optimizer.step()
        assert len(kept) == 260

    torch_pool.enable(budget="4GiB")
    check_one_warning_and_no_search(job)


def replay_buffer():
    """A buffer of small tensors fills, beside a data set of Python objects."""

    def job(optimizer):
        _data = [{"text": [str(n)], "label": [n]} for n in range(100_000)]
        buffer = []
        for _ in range(400):
            buffer += [take(512) for _ in range(1000)]
            optimizer.step()

    torch_pool.enable(budget="4GiB")
    check_one_warning_and_no_search(job)


def late_enable_beside_a_prefetcher():
    """`enable()` does search, once. The thread is made to finish a tuple right after each call."""
    old, data = take(MIB), [torch.ones(256, 1024), torch.ones(256)]
    go, waiting, done = threading.Semaphore(0), threading.Semaphore(0), threading.Event()
    sums, errors, calls = [], [], collections.Counter()

    def copies():
        yield from (each.cuda() for each in data)
        waiting.release()
        go.acquire()

    def prefetch():
        while not done.is_set():
            try:
                sums.append(tuple(copies())[1].sum().item())
            except SystemError as error:
                errors.append(error)

    def finish_a_batch():
        go.release()
        assert waiting.acquire(timeout=60)

    def after_call(frame, event, function):
        # Only once the search has begun. Before that, the allocators are changing places.
        if event == "c_return" and searches and calls[function.__name__] < 3:
            calls[function.__name__] += 1
            finish_a_batch()

    thread = threading.Thread(target=prefetch, daemon=True)
    thread.start()
    assert waiting.acquire(timeout=60)
    searches = searches_from_now_on()
    sys.setprofile(after_call)
    torch_pool.enable()
    sys.setprofile(None)
    finish_a_batch()
    done.set()
    go.release()
    thread.join()
    assert errors == []
    assert len(sums) > 3
    assert set(sums) == {256}
    assert searches == ["gc.get_objects"]
    # The search found the old tensor, so it grows into the pool.
    pages = torch_pool.stats().pages_created
    old.resize_(256 * MIB)
    assert torch_pool.stats().pages_created > pages


if __name__ == "__main__":
    globals()[sys.argv[1]]()
