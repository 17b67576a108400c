"""Seeded random programs, which use their tensors in every way that offloading has to see."""

import contextlib
import ctypes
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

WIDTH = 512  # A weight and an activation each take 1 MiB, which is the least that is offloaded.
LAYERS = 16
STEPS = 7


@functools.cache
def halving_kernel():
    import triton
    import triton.language as tl

    @triton.jit
    def halve(pointer):
        places = pointer + tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(places, tl.load(places) * 0.5)

    return halve


class KeptPointer:
    """Another library's view of a tensor, of which PyTorch hears nothing more."""

    dtype = torch.float32

    def __init__(self, tensor):
        self.address, self.count, self.is_cuda = tensor.data_ptr(), tensor.numel(), tensor.is_cuda

    def data_ptr(self):
        return self.address

    def halve(self):
        if self.is_cuda:
            halving_kernel()[(self.count // 1024,)](self)
        else:
            numpy.ctypeslib.as_array((ctypes.c_float * self.count).from_address(self.address))[
                :
            ] /= 2


def halve_in_a_kernel(tensor):
    """On the CPU, NumPy stands in for an extension that takes its pointer in C++."""
    if tensor.is_cuda:
        halving_kernel()[(tensor.numel() // 1024,)](tensor)
    else:
        tensor.detach().numpy()[:] /= 2
    return tensor


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := halve_in_a_kernel(x.contiguous().clone()))
        return y

    @staticmethod
    def backward(context, gradient):
        return halve_in_a_kernel(gradient * context.saved_tensors[0].cos())


class Wrapped(torch.Tensor):
    """A subclass whose bytes are in an inner tensor, as those of a quantized weight are."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, given=(), named=None):
        return operator(*tree_map_only(cls, lambda each: each.inner, given), **named or {})


class Program:
    def __init__(self, where, seed):
        self.where, self.choices, self.step = where, random.Random(seed), 0
        self.side = torch.cuda.Stream() if where.type == "cuda" else None
        self.threads, self.pending, self.notes = ThreadPoolExecutor(2), [], {}
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("layer_")]
        self.layers = [self.choices.choice([self.layer_plain, *kinds]) for _ in range(LAYERS)]
        self.weights = [self.square().div_(24).requires_grad_() for _ in self.layers]
        self.frozen = [self.square().div_(24) for _ in self.layers]
        self.early = {at: KeptPointer(self.frozen[at]) for at in range(0, LAYERS, 3)}
        self.optimizer = torch.optim.SGD(self.weights, 0.01, 0.9, foreach=seed % 2 == 0)

    def square(self):
        return torch.randn(WIDTH, WIDTH, device=self.where)

    def layer_plain(self, at, x):
        return x @ self.frozen[at]

    def layer_views(self, at, x):
        left, right = x.chunk(2, 1)
        half = self.frozen[at][WIDTH // 2 :]
        return left @ half + right @ self.frozen[at].T[: WIDTH // 2]

    def layer_writes_in_place(self, at, x):
        self.frozen[at].data[self.step :: 2].neg_()
        return (x @ self.frozen[at]).relu_()

    def layer_changes_what_was_saved(self, at, x):
        y = (x @ self.frozen[at]).tanh()
        self.pending.append(lambda: y.data.mul_(0.5))
        return y + 0

    def layer_cheap_to_make_again(self, at, x):
        y = torch.nn.functional.dropout(x.sin().mul_(2).tanh(), 0.1)
        return (y.half().sigmoid().float() * x.exp().log1p()).cos()

    def layer_changes_a_source(self, at, x):
        scale, shift = torch.full_like(x[0].detach(), 0.9), self.frozen[at]
        y = ((x * scale).sin() @ shift).sin().cos()
        change = self.choices.choice([torch.Tensor.neg_, halve_in_a_kernel])
        self.pending += [scale.data.zero_, lambda: change(shift.data)]
        return y

    def layer_on_a_side_stream(self, at, x):
        if self.side is None:
            return self.layer_plain(at, x)
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        x.record_stream(self.side)
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(3_000_000)
            y = x @ self.frozen[at].neg_().clone()
        z = x.sin()
        main.wait_stream(self.side)
        y.record_stream(main)
        return y + z

    def layer_on_a_thread(self, at, x):
        """The thread writes the weight while the later layers run."""
        y = x + x.detach() @ self.frozen[at]
        self.pending.append(self.threads.submit(self.frozen[at].mul_, -0.99).result)
        return y

    def layer_custom_function(self, at, x):
        return Halved.apply(x)

    def layer_kernel_writes_weight(self, at, x):
        if self.step % 3 == 2:
            halve_in_a_kernel(self.frozen[at])
        return x + x.detach() @ self.frozen[at]

    def layer_kept_pointer(self, at, x):
        if at not in self.early and self.step == 2:
            self.early[at] = KeptPointer(self.frozen[at])
        if at in self.early:
            self.early[at].halve()
        return x + x.detach() @ self.frozen[at]

    def layer_pointer_to_activation(self, at, x):
        y = (x @ self.frozen[at]).tanh()
        self.pending.append(KeptPointer(y).halve)
        return y + 0

    def layer_subclass(self, at, x):
        return x + x.detach() @ Wrapped(self.frozen[at])

    def layer_checkpointed(self, at, x):
        return checkpoint(lambda x: (x @ self.frozen[at]).sin(), x, use_reentrant=False)

    def layer_graph(self, at, x):
        if self.side is None or self.step < 3:
            return self.layer_plain(at, x)
        if at not in self.notes:
            for finish in self.pending:  # No other thread may call CUDA during a capture.
                finish()
            self.pending.clear()
            source, graph = torch.zeros_like(x[:WIDTH]), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = source.sin() + self.frozen[at].neg_()
            self.notes[at] = source, graph, result
        source, graph, result = self.notes[at]
        source.copy_(x.detach()[:WIDTH])
        graph.replay()
        return x + x.detach() @ self.frozen[at] + result.mean()

    def loss(self, rows, fails_at=None):
        x = torch.randn(rows, WIDTH, device=self.where)
        try:
            for at, layer in enumerate(self.layers):
                if at == fails_at:
                    x @ x[1:]
                x = layer(at, (x @ self.weights[at]).tanh())
        finally:
            while self.pending:
                self.pending.pop()()
        return x.square().mean()

    def steps(self):
        places = list(map(torch._C._data_address, self.weights + self.frozen))
        for self.step in range(STEPS):
            if self.choices.random() < 0.2:
                with contextlib.suppress(RuntimeError):
                    self.loss(WIDTH, self.choices.randrange(LAYERS))
            for _ in range(self.choices.choice([1, 1, 1, 2])):
                (loss := self.loss(self.choices.choice([WIDTH, WIDTH, 640]))).backward()
                yield loss.detach()
            self.optimizer.step()
            self.optimizer.zero_grad()
        assert list(map(torch._C._data_address, self.weights + self.frozen)) == places
        yield from (each.detach().double().abs().sum() for each in self.weights + self.frozen)
        self.threads.shutdown()
