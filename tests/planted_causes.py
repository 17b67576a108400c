"""Programs that waste memory, and the words that must open the explanation of each.

Each runs on any device, and returns what `explain()` says while its variables are alive.
"""

import copy
import gc
import sys
import warnings
import weakref

import torch

from torch_pool import explain

CAUSES = {}


def cause(opening):
    def register(program):
        CAUSES[program.__name__] = program, opening.replace("$", f" in {program.__name__}()")
        return program

    return register


def trained(device):
    layers = (each for _ in range(4) for each in (torch.nn.Linear(512, 512), torch.nn.Tanh()))
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    model(batch(device)).sum().backward()
    optimizer.step()
    return model, optimizer


def batch(device):
    return torch.ones(256, 512, device=device)


@cause("The autograd graph behind `losses`$, a list of 85 tensors")
def losses_appended_with_their_graphs(device):
    model, _optimizer = trained(device)
    losses = []
    for _ in range(85):
        loss = model(batch(device)).mean()
        losses.append(loss)
    return explain(device)


@cause("The autograd graph behind `total`$:")
def evaluation_without_no_grad(device):
    model, _optimizer = trained(device)
    total = 0
    for _ in range(40):
        total += model(batch(device)).mean()
    return explain(device)


def watch(model):
    outputs = []

    def keep(module, inputs, output):
        outputs.append(output.detach())

    model[3].register_forward_hook(keep)


@cause("`outputs` in the closure of keep(), a list of 60 tensors")
def a_hook_that_keeps_outputs(device):
    model, _optimizer = trained(device)
    watch(model)
    for _ in range(60):
        model(batch(device)).sum().backward()
    return explain(device)


def best_of(device):
    model, optimizer = trained(device)
    return copy.deepcopy(model), model, optimizer


@cause("The parameters of `_best`$, a second Sequential like `_model`$")
def a_second_copy_of_a_model(device):
    _best, _model, _optimizer = best_of(device)
    _best.append(torch.nn.Linear(4096, 4096, device=device))
    _model.append(torch.nn.Linear(4096, 4096, device=device))
    return explain(device)


def fail(device):
    _activations = [batch(device) for _ in range(100)]
    raise RuntimeError("as if memory had run out")


@cause("The frames of the last traceback")
def a_stale_traceback(device):
    _model, _optimizer = trained(device)
    try:
        fail(device)
    except RuntimeError as error:
        sys.last_traceback = error.__traceback__
    try:
        return explain(device)
    finally:
        del sys.last_traceback


@cause("`_failure`$, an error whose traceback keeps 100 tensors")
def an_exception_that_was_kept(device):
    try:
        fail(device)
    except RuntimeError as error:
        _failure = error
    return explain(device)


class Remembering(torch.nn.Tanh):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, values):
        self.seen.append(values.detach())
        return super().forward(values)


@cause("`model[*].seen`$, a list of 90 tensors")
def layers_that_remember(device):
    model = torch.nn.Sequential(Remembering(), Remembering(), Remembering())
    for _ in range(30):
        model(batch(device))
    return explain(device)


@cause("`_corners`$, a list of 20 tensors")
def small_views_of_large_tensors(device):
    _model, _optimizer = trained(device)
    _corners = [torch.ones(1024, 1024, device=device)[0, :4] for _ in range(20)]
    return explain(device)


@cause("`checkpoints`$, a dict of 80 tensors")
def checkpoints_kept_on_the_device(device):
    model, _optimizer = trained(device)
    checkpoints = {}
    for epoch in range(10):
        checkpoints[epoch] = copy.deepcopy(model.state_dict())
    return explain(device)


@cause("Tensors that no variable reaches")
def a_reference_cycle(device):
    gc.disable()
    try:
        cycle = [batch(device) for _ in range(100)]
        cycle.append(cycle)
        del cycle
        return explain(device)
    finally:
        gc.enable()


@cause("Weights that backward(create_graph=True) tied to their gradients")
def models_left_in_cycles_by_create_graph(device):
    weights = []
    for _ in range(8):
        model = torch.nn.Linear(512, 512, device=device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model(batch(device)).square().mean().backward(create_graph=True)
        weights += map(weakref.ref, model.parameters())
    del model
    answer = explain(device)
    for weight in weights:
        weight().grad = None
    return answer


def _step_that_runs_out(device):
    model, _optimizer = trained(device)
    outputs = [model(batch(device)).detach() for _ in range(60)]
    raise torch.OutOfMemoryError(f"{len(outputs)} were enough")


@cause("`outputs` in _step_that_runs_out(), a list of 60 tensors")
def inside_the_handler_of_an_error(device):
    try:
        _step_that_runs_out(device)
    except torch.OutOfMemoryError:
        return explain(device)


@cause("`outputs` in _step_that_runs_out(), a list of 60 tensors")
def inside_a_handler_that_names_the_error(device):
    try:
        _step_that_runs_out(device)
    except torch.OutOfMemoryError as _error:
        return explain(device)
