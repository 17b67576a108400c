"""`explain()`, on the CPU's tensors. tests/gpu/explaining does it on a GPU."""

import gc
import pickle
import sys
import types
import weakref

import pytest
import torch
from planted_causes import CAUSES
from support import MIB, python
from torch.utils.checkpoint import checkpoint

import torch_pool
from torch_pool import Explanation, Owner

pytestmark = pytest.mark.each_release


@pytest.fixture(autouse=True)
def _no_leftovers():
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    gc.collect()


def mebibytes(size, **options):
    return torch.ones(size * MIB // 4, **options)


def sizes():
    """The owners of a MiB or more, by kind and the first name in backquotes."""
    totals = {}
    for owner in torch_pool.explain("cpu").owners:
        key = owner.kind, owner.name.partition("`")[2].partition("`")[0]
        totals[key] = totals.get(key, 0) + owner.bytes
    return {key: size // MIB for key, size in totals.items() if size >= MIB}


@pytest.mark.parametrize("name", CAUSES)
def test_the_first_line_names_a_planted_cause(name):
    program, opening = CAUSES[name]
    assert str(program("cpu")).startswith(opening)


def test_a_model_its_gradients_and_its_optimizer_count_once_each():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(4)))
    model[3].weight = model[0].weight
    model.register_buffer("table", mebibytes(5))
    _layer, _aliases = model[1], [*model.state_dict().values(), model[2].weight.T]
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    assert sizes() == {
        ("parameters", "model"): 8,
        ("gradients", "model"): 3,
        ("optimizer", "optimizer"): 6,
    }


class Slotted:
    __slots__ = ("empty", "full")


class Registry:
    pass


def test_tensors_are_named_by_the_way_to_them(monkeypatch):
    trainer = types.SimpleNamespace(log=types.SimpleNamespace(images={"a": [mebibytes(1)]}))
    trainer.slotted = Slotted()
    trainer.slotted.full = mebibytes(2)
    monkeypatch.setattr(Registry, "cache", [mebibytes(3)], raising=False)
    monkeypatch.setitem(sys.modules, "library", types.ModuleType("library"))
    sys.modules["library"].table = mebibytes(4)
    _storage, _sparse = mebibytes(5).untyped_storage(), mebibytes(2).to_sparse()
    _waiting = (each for each in [mebibytes(7)])
    leaf = mebibytes(8, requires_grad=True)
    leaf.grad = mebibytes(8)
    _meta = mebibytes(100, device="meta")
    assert sizes() == {
        ("variable", "trainer.log.images"): 1,
        ("variable", "trainer.slotted.full"): 2,
        ("variable", "Registry.cache"): 3,
        ("variable", "library.table"): 4,
        ("variable", "_storage"): 5,
        ("variable", "_sparse"): 6,
        ("variable", "_waiting"): 7,
        ("variable", "leaf"): 8,
        ("gradients", "leaf"): 8,
    }


class Stash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(mebibytes(2))
        ctx.extra = {"table": mebibytes(3)}
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_what_a_custom_function_keeps_goes_to_its_graph():
    loss = Stash.apply(torch.ones(1, requires_grad=True)).sum()
    assert sizes() == {("graph", "loss"): 5}
    loss.backward()
    assert sizes() == {("graph", "loss"): 3}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_not_run_again(reentrant):
    runs = []

    def block(values):
        runs.append(1)
        return values.sin().cos()

    loss = checkpoint(block, mebibytes(4, requires_grad=True) * 2, use_reentrant=reentrant).sum()
    assert (sizes(), runs) == ({("graph", "loss"): 8}, [1])
    loss.backward()


def test_saved_tensors_are_not_unpacked():
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: [saved.detach()], pytest.fail):
        _loss = mebibytes(4, requires_grad=True).exp().sum()
    assert sizes() == {("graph", "_loss"): 8}


def test_it_keeps_nothing_alive_even_without_the_collector():
    values, model = mebibytes(1), torch.nn.Linear(2, 2)
    loss = model(torch.ones(2)).exp()
    references = [weakref.ref(each) for each in (values, model, loss)]
    gc.disable()
    try:
        answer = torch_pool.explain("cpu")
        del values, model, loss
        assert [reference() for reference in references] == [None] * 3
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert pickle.loads(pickle.dumps(answer)) == answer


def test_a_dictionary_from_locals_is_left_whole():
    _values = mebibytes(1)
    variables = locals()
    torch_pool.explain("cpu")
    assert "_values" in variables


def test_it_runs_none_of_the_programs_code():
    calls = []

    class Watched:
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    class Noisy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            calls.append(function)
            return super().__torch_function__(function, types, arguments, options)

    watched = Watched()
    watched.inner = mebibytes(2).as_subclass(Noisy)
    calls.clear()
    assert (sizes(), calls) == ({("variable", "watched.inner"): 2}, [])


def test_odd_objects_do_not_stop_it():
    class Unfinished(torch.nn.Module):
        def __init__(self):
            pass

    base = torch.ones(2, 2, requires_grad=True) * 2
    rows = base.unbind()
    base.add_(1)
    with torch._subclasses.FakeTensorMode():
        fake = mebibytes(50)
    chain = None
    for _ in range(5000):
        chain = types.SimpleNamespace(next=chain)
    nested = torch.nested.nested_tensor([mebibytes(1), mebibytes(2)], layout=torch.jagged)
    _all = [Unfinished(), torch.nn.LazyLinear(2), rows, fake, nested, torch.ones(2).to_mkldnn()]
    _all += [torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), weakref.proxy(Registry())]
    del nested
    assert sizes() == {("variable", "_all"): 3}
    inside = []
    torch.func.grad(lambda values: inside.append(sizes()) or values.sum())(torch.ones(2))
    assert inside == [{("variable", "_all"): 3}]


def test_a_difference_shows_what_grew():
    history, gone, _steady = [mebibytes(1)], mebibytes(2), mebibytes(9)
    before = torch_pool.explain("cpu")
    history += [mebibytes(1) for _ in range(5)]
    del gone
    change = torch_pool.explain("cpu") - before
    assert [(each.bytes, each.tensors) for each in change.owners] == [(5 * MIB, 5), (-2 * MIB, -1)]
    assert "a list of 6 tensors: +5.00 MiB, of a change of +3.00 MiB" in str(change)
    assert str(before - before) == "Nothing changed on the CPU."
    with pytest.raises(ValueError, match="the CPU, and one of GPU 0"):
        before - Explanation(device="GPU 0", owners=())


def test_long_tables_are_cut_and_names_stay_text():
    owners = (Owner(kind="variable", name=f"`<b>{n}`", bytes=MIB, tensors=1) for n in range(20))
    answer = Explanation(device="GPU 0", owners=tuple(owners))
    assert str(answer).splitlines()[-1].split() == ["8.00", "MiB", "8", "8", "more"]
    assert "more" not in answer.format(rows=None)
    assert "<code>&lt;b&gt;0</code>" in answer._repr_html_()


def test_it_does_not_start_cuda():
    code = "import torch, torch_pool; print(torch_pool.explain(), torch.cuda.is_initialized())"
    assert python(code).stdout == "Nothing is live on GPU 0. False\n"
