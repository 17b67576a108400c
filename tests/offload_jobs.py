"""Small jobs for the tests of offloading. Each yields a tensor for every step, to be compared."""

import collections
import contextlib
import copy
import io
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 6
# With fewer, a product reads a weight of `wide` only once, and so reads it in place.
ROWS = 32


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + torch.tanh(self.linear(self.norm(x)))


class Stack(nn.Module):
    """`call` runs one block."""

    def __init__(self, where, width, depth, call=lambda block, x: block(x)):
        super().__init__()
        with where:
            self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.width, self.call = width, call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x


def batch(model, rows):
    return torch.randn(rows, model.width, device=next(model.parameters()).device)


def deep(where, **options):
    """Its activations take 100 MiB for 8,192 rows, and all else next to nothing."""
    return Stack(where, 64, 16, **options)


def wide(where, depth=8, **options):
    """Each layer's weights take 4 MiB, and its activations next to nothing."""
    return Stack(where, 1024, depth, **options)


def training(model, rows, optimizer=None, backward=torch.Tensor.backward, around=None, passes=1):
    """`rows` is a number, or a list with one for each step."""
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(trained)
    for count in rows if isinstance(rows, list) else [rows] * STEPS:
        for _ in range(passes):
            with around() if around else contextlib.nullcontext():
                loss = model(batch(model, count)).float().square().mean()
            backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()
    yield sum(each.detach().sum() for each in trained)


def inference(*models, calls=1, rows=ROWS):
    for _ in range(STEPS):
        x = batch(models[0], rows)
        for model in models:
            for _ in range(calls):
                with torch.inference_mode():
                    x = model.eval()(x)
        yield x.sum()


def many_activations(where):
    return training(deep(where), 8192)


def much_state(where):
    return training(wide(where), 4)


def fused_state(where):
    model = wide(where)
    return training(model, 4, torch.optim.AdamW(model.parameters(), fused=True))


def much_state_updated_at_once(where):
    model = wide(where)
    return training(model, 4, torch.optim.AdamW(model.parameters(), foreach=True))


def large_model(where):
    return inference(wide(where, 24))


def frozen_base(where, **options):
    model = wide(where, 24, **options).requires_grad_(False)
    for block in model.blocks:
        block.norm.requires_grad_()
    return training(model, ROWS)


def frozen_base_checkpointed(where):
    return frozen_base(where, call=lambda block, x: checkpoint(block, x, use_reentrant=False))


def trained_weights(where):
    model = wide(where, 12)
    return training(model, 4, torch.optim.SGD(model.parameters(), lr=0.01))


def autocast(where):
    return training(deep(where), 8192, around=lambda: torch.autocast(where.type, torch.bfloat16))


def accumulation(where):
    return training(deep(where), [8192] * 3, passes=3)


def changing_batches(where):
    return training(deep(where), [8192, 4096, 8192, 6000, 8000, 1000, 8192, 7000])


def some_checkpoints(where, is_reentrant=False):
    def call(block, x):
        if block in model.blocks[1::3]:
            return checkpoint(block, x, use_reentrant=is_reentrant)
        return block(x)

    model = deep(where, call=call)
    return training(model, 8192)


def reentrant_checkpoints(where):
    return some_checkpoints(where, is_reentrant=True)


def own_hooks(where):
    """They round what is saved, so the results show whether they ran."""

    def call(block, x):
        if block not in model.blocks[::2]:
            return block(x)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: (saved.half(), saved.dtype), lambda pair: pair[0].to(pair[1])
        ):
            return block(x)

    model = deep(where, call=call)
    return training(model, 8192)


def retained_graph(where):
    def twice(loss):
        loss.backward(retain_graph=True)
        loss.backward()

    return training(deep(where), 8192, backward=twice)


def double_backward(where):
    def with_penalty(loss):
        [gradient] = torch.autograd.grad(loss, model.blocks[0].linear.weight, create_graph=True)
        (loss + gradient.square().sum()).backward()

    model = deep(where)
    return training(model, [8192] * 3, backward=with_penalty)


def activations_changed_after_saving(where, delay=1):
    """Through `.data`, so the backward pass raises nothing, and uses the new values."""

    def call(block, x):
        if block is model.blocks[0]:
            kept.clear()
        kept.append(block(x))
        if len(kept) > delay:
            kept.popleft().data.mul_(0.5)
        return kept[-1]

    model, kept = deep(where, call=call), collections.deque()
    return training(model, 8192)


def activations_changed_long_after(where):
    return activations_changed_after_saving(where, delay=11)


def function_transform_inside(where):
    def call(block, x):
        slope = torch.func.grad(lambda row: block(row).sum())(x[0].detach())
        return block(x) + slope

    return training(deep(where, call=call), 8192)


def tied_weights(where):
    model = wide(where, 24)
    for block in model.blocks[1::4]:
        block.linear.weight = model.blocks[2].linear.weight
    return inference(model)


def inference_that_changes(model, change):
    """`change` runs as some layers are called. The last result is the sum of the weights."""
    for block in model.blocks[1::5]:
        block.linear.register_forward_pre_hook(change)
    yield from inference(model)
    yield sum(each.detach().sum() for each in model.parameters())


def weights_that_change_themselves(where):
    """Some through `.data`, which PyTorch does not notice, and some before their own call."""

    def call(block, x):
        if block in model.blocks[::5]:
            block.linear.weight.data.mul_(0.9)
        return block(x)

    def change(module, inputs):
        module.weight.data.mul_(1.01)

    model = wide(where, 24, call=call)
    return inference_that_changes(model, change)


def weights_that_change_now_and_then(where):
    """Not in the first calls, and through aliases as well. One block runs twice in each call."""

    def call(block, x):
        calls[block] += 1
        if block in model.blocks[::5] and calls[block] % 4 == 3:
            aliases[block].mul_(0.9)
        return block(block(x) if block is model.blocks[6] else x)

    def change(module, inputs):
        calls[module] += 1
        if calls[module] % 4 == 3:
            module.weight.data.mul_(1.01)

    model, calls = wide(where, 24, call=call), collections.Counter()
    aliases = {block: block.linear.weight.data for block in model.blocks}
    return inference_that_changes(model, change)


def weights_behind_pointers(where):
    """A custom kernel takes a pointer that allows writing, whether it writes or not."""

    def point(module, inputs):
        module.weight.data_ptr()

    model = wide(where, 24)
    for block in model.blocks:
        block.linear.register_forward_pre_hook(point)
    return inference(model)


def updated_during_backward(where):
    def update(weight):
        weight.data.sub_(weight.grad, alpha=0.01)
        weight.grad = None

    model = wide(where, 24)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    for _ in range(STEPS):
        model(batch(model, 4)).square().mean().backward()
        yield sum(each.detach().sum() for each in model.parameters())


def saved_at_any_moment(where):
    def save(*ignored):
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        file.seek(0)
        weights, state = torch.load(file, map_location="cpu")
        sums.append(sum(each.sum() for each in weights.values()))
        sums.extend(each["exp_avg"].sum() for each in state["state"].values())

    model, sums = wide(where, 4), []
    optimizer = torch.optim.AdamW(model.parameters())
    model.blocks[2].register_forward_hook(save)
    optimizer.register_step_pre_hook(save)
    yield from training(model, [4] * 4, optimizer)
    yield from sums


def closure(where):
    model = deep(where)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        loss = model(batch(model, 8192)).square().mean()
        loss.backward()
        return loss.detach()

    return (optimizer.step(step) for _ in range(STEPS))


def no_optimizer(where):
    model = deep(where)
    for _ in range(STEPS):
        loss = model(batch(model, 8192)).square().mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), gradients, alpha=0.01)
        yield loss.detach()


def teacher_and_average(where):
    student, teacher = wide(where, 4), wide(where, 8).eval()
    average, optimizer = copy.deepcopy(student), torch.optim.AdamW(student.parameters())
    for _ in range(STEPS):
        x = batch(student, 4)
        with torch.no_grad():
            wanted = teacher(x)
        nn.MSELoss()(student(x), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(student.parameters()), 0.1)
        yield sum(each.detach().sum() for each in average.parameters())


def compiled(where):
    model = deep(where)
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return training(model, 8192)


def compiled_whole(where):
    torch.compiler.reset()
    return training(torch.compile(wide(where, 4), backend="aot_eager"), 4)


def own_optimizer(where):
    """It is no `torch.optim.Optimizer`, and there is no `nn.Module`."""
    weights = [(torch.randn(1024, 1024, device=where) / 32).requires_grad_() for _ in range(6)]
    speeds = [torch.zeros_like(each) for each in weights]
    for _ in range(STEPS + 2):
        x = torch.randn(ROWS, 1024, device=where)
        for weight in weights:
            x = torch.tanh(x @ weight)
        loss = x.square().mean()
        with torch.no_grad():
            gradients = torch.autograd.grad(loss, weights)
            for weight, speed, gradient in zip(weights, speeds, gradients, strict=True):
                weight.sub_(speed.lerp_(gradient, 0.1))
        del gradients, gradient
        yield loss.detach()


def weight_listed_twice(where):
    model = wide(where, 6)
    listed = [*model.parameters(), model.blocks[0].linear.weight]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer = torch.optim.AdamW(listed, foreach=False)
    return training(model, 4, optimizer)


def cache_keyed_by_address(where):
    def call(block, x):
        weight = block.linear.weight
        return block(x) + prepared.setdefault(weight.data_ptr(), weight.sum(1))

    prepared = {}
    yield from inference(wide(where, 24, call=call))
    yield torch.tensor(len(prepared))


def growing_cache(where):
    caches = [torch.randn(512, 1024, device=where).sin() for _ in range(24)]
    query = torch.randn(1, 1024, device=where)
    for _ in range(STEPS + 2):
        for at, cache in enumerate(caches):
            caches[at] = torch.cat([cache, query])
            query = torch.softmax(query @ caches[at].T, -1) @ caches[at]
        yield query.sum()


def resized_storages(where):
    """Megatron frees what autograd has saved in this way, and FSDP its weights."""

    def call(block, x):
        y = block(x)
        spare = y * 2
        size = spare.untyped_storage().nbytes()
        spare.untyped_storage().resize_(0)
        spare.untyped_storage().resize_(size)
        return y + torch._lazy_clone(spare.detach().fill_(0.5))

    return training(deep(where, call=call), [8192] * 4)


def compiled_autograd(where):
    def backward(loss):
        compiler = torch.compile(backend="eager", fullgraph=True)
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()

    torch.compiler.reset()
    return training(Stack(where, 64, 8), [8192] * 4, backward=backward)


def sparse_gradients(where):
    table = nn.Embedding(8192, 256, sparse=True, device=where)
    model = Stack(where, 256, 8)
    optimizer = torch.optim.SGD([*table.parameters(), *model.parameters()], lr=0.1)
    for _ in range(STEPS):
        loss = model(table(torch.randperm(8192, device=where)[:2048])).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()
