"""`tg.compile_training` and the backend of `torch.compile` against eager PyTorch."""

import copy

import pytest
import tg
import torch
from architectures import ARCHITECTURES
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten()
        )
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.head = nn.Linear(16, 3)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        h = self.frozen(self.body(x))
        with torch.no_grad():
            size = h.abs().mean()
        return self.head(h / size + h.detach().tanh())


def loss_fn(module, x, y):
    return functional.cross_entropy(module(x), y)


def batch(rows=8):
    return torch.randn(rows, 2, 4, 4), torch.randint(3, (rows,))


def two_groups(module):
    return [
        {"params": module.body.parameters(), "weight_decay": 0.2},
        {"params": list(module.parameters())[3:], "lr": 0.03},
    ]


OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, 0.1),
    "momentum": lambda params: torch.optim.SGD(params, 0.1, momentum=0.8, dampening=0.3, maximize=True),
    "nesterov": lambda params: torch.optim.SGD(params, 0.1, momentum=0.8, nesterov=True),
    "adam": lambda params: torch.optim.Adam(params, 0.01, betas=(0.8, 0.9)),
    "adamw": lambda params: torch.optim.AdamW(params, 0.01, eps=1e-6),
}


def eager_step(module, optimizer, loss, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(module.parameters(), clip)
    optimizer.step()
    return loss.detach()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_steps_are_those_of_pytorch_under_a_schedule(kind, own_cache):
    torch.manual_seed(0)
    module = Net()
    eager = copy.deepcopy(module)
    optimizer, reference = (OPTIMIZERS[kind](two_groups(each)) for each in (module, eager))
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (optimizer, reference)]
    step = tg.compile_training(module, loss_fn, optimizer, batch(), topology="cpu:2", spread=True, clip_grad_norm=0.7)
    for rows in [8, 8, 6, 8, 6]:
        x, y = batch(rows)
        assert_close(step(x, y), eager_step(eager, reference, loss_fn(eager, x, y), 0.7))
        for schedule in schedules:
            schedule.step()
    assert len(list(own_cache.iterdir())) == 2
    assert len(step.plan.report()["devices"]) == 2
    assert_close(step.state_dict(), eager.state_dict())
    assert_close(step.optimizer_state_dict()["state"], reference.state_dict()["state"])


def test_state_goes_in_and_out_and_a_param_may_thaw():
    torch.manual_seed(0)
    module, eager = Net(), Net()
    optimizer, reference = (torch.optim.AdamW(each.parameters(), 0.01) for each in (module, eager))
    step = tg.compile_training(module, loss_fn, optimizer, batch())
    step(*batch())
    for _ in range(3):
        eager_step(eager, reference, loss_fn(eager, *batch()))
    module.load_state_dict(eager.state_dict())
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    for _ in range(3):
        x, y = batch()
        assert_close(step(x, y), eager_step(eager, reference, loss_fn(eager, x, y)))
        for each in (module, eager):
            each.frozen.requires_grad_(True)
    assert_close(step.state_dict(), eager.state_dict())
    assert_close(step.optimizer_state_dict()["state"], reference.state_dict()["state"])


@pytest.mark.parametrize("name, strategy", [("llama", "pp=2,micro_batch=1"), ("t5", "dp=2"), ("mixtral", None)])
def test_a_language_model_trains(name, strategy):
    torch.manual_seed(0)
    make, draw = ARCHITECTURES[name]
    module = make().eval()
    eager = copy.deepcopy(module)
    optimizer, reference = (torch.optim.SGD(each.parameters(), 0.1) for each in (module, eager))
    ids = draw()["input_ids"]

    def loss(each, ids, labels):
        return each(input_ids=ids, labels=labels, use_cache=False).loss

    step = tg.compile_training(module, loss, optimizer, (ids, ids), topology="cpu:2", spread=True, strategy=strategy)
    for _ in range(3):
        inputs = draw()["input_ids"], draw()["input_ids"]
        assert_close(step(*inputs), eager_step(eager, reference, loss(eager, *inputs)))
    assert_close(step.state_dict(), eager.state_dict())


def test_autocast_computes_in_bf16_and_keeps_f32_weights():
    torch.manual_seed(0)
    module, x = nn.Linear(8, 8, bias=False), torch.randn(4, 8)
    eager = copy.deepcopy(module)

    def loss(each, x):
        with torch.autocast("cpu"):
            y = each(x)
        return y.float().square().sum(), y

    step = tg.compile_training(module, loss, torch.optim.SGD(module.parameters(), 0.01), (x,))
    expected = loss(eager, x)
    eager_step(eager, torch.optim.SGD(eager.parameters(), 0.01), expected[0])
    assert torch.equal(step(x)[1], expected[1])
    # PyTorch rounds the gradient, of up to about 8, to the 8 bits of bf16.
    torch.testing.assert_close(step.state_dict(), eager.state_dict(), atol=0.01 * 8 / 256, rtol=0)


def test_dropout_has_one_mask_for_both_passes_and_a_new_one_each_step():
    module = nn.ParameterDict({"w": torch.ones(500)})

    def loss(each):
        kept = functional.dropout(each["w"], 0.5)
        return kept.sum(), kept != 0

    step = tg.compile_training(module, loss, torch.optim.SGD(module.parameters(), 0.125), ())
    first, second = step()[1], step()[1]
    assert not torch.equal(first, second)
    assert_close(step.state_dict()["w"], 1 - 0.25 * first - 0.25 * second)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


def test_what_would_train_otherwise_is_refused_by_name():
    module, x = nn.Linear(2, 1), torch.ones(2)
    params = list(module.parameters())
    cases = [
        (torch.optim.Adam(params, amsgrad=True), nn.Linear.forward, "amsgrad"),
        (torch.optim.RMSprop(params), nn.Linear.forward, "RMSprop"),
        (torch.optim.SGD([nn.Parameter(x)]), nn.Linear.forward, "that the module has not"),
        (torch.optim.SGD(params), lambda each, x: Reverse.apply(each(x)), "Reverse"),
        (torch.optim.SGD(params), lambda each, x: each(x) * x, "one element"),
    ]
    for optimizer, loss, cause in cases:
        with pytest.raises(tg.Error, match=cause):
            tg.compile_training(module, loss, optimizer, (x,))


def test_torch_compile_runs_both_passes_in_tg(own_cache):
    torch.manual_seed(0)
    module = Net()
    eager = copy.deepcopy(module)
    fast = torch.compile(module, backend="tg", fullgraph=True, options={"topology": "cpu:2", "spread": True})
    optimizer, reference = (torch.optim.SGD(each.parameters(), 0.1) for each in (module, eager))
    for rows in [8, 8, 6]:
        x, y = batch(rows)
        assert_close(
            eager_step(module, optimizer, loss_fn(fast, x, y)), eager_step(eager, reference, loss_fn(eager, x, y))
        )
        with torch.no_grad():
            assert_close(fast(x), eager(x))
    assert_close(module.state_dict(), eager.state_dict())
    assert module.unused.weight.grad is None
    assert len(list(own_cache.iterdir())) >= 6


def test_torch_compile_refuses_what_it_cannot_do():
    x = torch.ones(2, requires_grad=True)
    for function, cause in [(torch.special.i0, "i0"), (lambda x: Reverse.apply(x * 2) + 1, "autograd")]:
        with pytest.raises(tg.Error, match=cause):
            torch.compile(lambda x, function=function: function(x), backend="tg", fullgraph=True)(x)
