"""Operators that the architectures do not reach, with their gradients. `tests/models/opinfo.py` tries far more samples."""

import pytest
import tg
import torch
from test_modules import Function
from torch import nn
from torch.nn import functional

aten = torch.ops.aten
IDS = torch.tensor([[2, 0, 2, 1], [1, 1, 3, 0], [0, 3, 2, 2]])


def elementwise(x):
    unary = [torch.atan, torch.asinh, torch.expm1, torch.sinh, functional.elu, functional.mish, functional.hardswish]
    unary += [functional.softplus, functional.logsigmoid, functional.leaky_relu, functional.selu, torch.frac]
    return [each(x) for each in unary] + [torch.atan2(x, x.flip(0)), (x / 9).acos(), x.clamp(-0.5, 1), x.fmod(0.7)]


def reductions(x):
    ordered = [x.sort(1, descending=True)[0], x.topk(2, 0, largest=False)[0], x.max(1)[0], x.amin(0)]
    return [*ordered, x.std(0), x.prod(1), x.cumprod(1), x.logsumexp(0), x.norm(3, 1), torch.cdist(x, x * 2, 1)]


def lookups(x):
    written = [x.scatter_add(1, IDS, x.sin()), x.scatter_reduce(1, IDS, x * 2, "amax"), x.index_add(1, IDS[0], x)]
    read = [x.gather(1, IDS), x[IDS[0, :3], IDS[1, :3]], functional.embedding(IDS % 3, x, padding_idx=1)]
    read.append(functional.embedding_bag(IDS % 3, x, padding_idx=-1))
    written.append(x.scatter(1, IDS[:, :1], 2.0, reduce="add").detach())
    return [*written, *read, x.masked_scatter(IDS > 1, x.T), x.unfold(1, 2, 1), x.roll(1, 1), x.tril()]


def images(x):
    image = torch.stack([x, x.cos()])[None]
    resized = [functional.interpolate(image, (5, 7), mode=mode) for mode in ("nearest", "bilinear", "bicubic", "area")]
    pooled = [functional.avg_pool2d(image, 2, ceil_mode=True), functional.adaptive_max_pool2d(image, 2)]
    moved = [
        functional.pad(image, (1, 2, 0, 1), "reflect"),
        functional.conv_transpose2d(image, image.transpose(0, 1), stride=2),
    ]
    return [*resized, *pooled, *moved, functional.instance_norm(image), functional.unfold(image, 2)]


def losses(x):
    labels, weight, shares = IDS[:, 0], torch.tensor([1.0, 2, 3, 4]), IDS / 4
    return [
        functional.cross_entropy(x, labels, weight, label_smoothing=0.1, ignore_index=0),
        functional.cross_entropy(x, shares, reduction="none"),
        functional.nll_loss(x, labels, reduction="sum"),
        functional.binary_cross_entropy(x.sigmoid(), shares),
        functional.binary_cross_entropy_with_logits(x, shares, pos_weight=weight),
        functional.huber_loss(x, shares, delta=0.5),
        functional.mse_loss(x, shares),
        functional.kl_div(x, shares, reduction="batchmean"),
    ]


def attention(x):
    heads = torch.stack([x, x.sin()])[None]
    attend = functional.scaled_dot_product_attention
    shared = heads[:, :1]
    return [
        attend(x, x, x, IDS[:, :3] > 0),
        attend(heads, shared, shared, is_causal=True, enable_gqa=True),
        attend(x, x, x, x[:, :3]),
    ]


def in_place(x):
    y = x * 2
    y[:, 1:3] *= 3
    apart = x.detach().clone().detach()
    apart += y
    with torch.no_grad():
        y[0] += 1
    return [y, apart]


@pytest.mark.parametrize("function", [elementwise, reductions, lookups, images, losses, attention, in_place])
def test_values_and_gradients(function):
    torch.manual_seed(0)
    module = nn.ParameterDict({"x": torch.randn(3, 4)})
    weights = [torch.randn_like(result) for result in function(module["x"])]

    def loss(each, weights):
        results = function(each["x"])
        return sum((result * weight).sum() for result, weight in zip(results, weights, strict=True)), results

    step = tg.compile_training(module, loss, torch.optim.SGD(module.parameters(), 1), (weights,))
    expected = loss(module, weights)
    expected[0].backward()
    found = step(weights), step.state_dict()["x"]
    torch.testing.assert_close(found, (expected, module["x"] - module["x"].grad), atol=1e-4, rtol=1e-4)


def backward_ops(x, w, g):
    scale, all_three = w[0, :, 0, 0], [True] * 3
    _, mean, deviation = aten.native_group_norm(x, scale, None, 2, 4, 16, 2, 1e-5)
    _, row_mean, row_deviation = aten.native_layer_norm(x, [4], scale, scale, 1e-5)
    return (
        aten.convolution_backward(g, x, w, [4], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, all_three),
        aten.avg_pool2d_backward(g, x, [2, 2], [2, 2], [0, 0], False, True, None),
        aten._adaptive_avg_pool2d_backward(g, x),
        aten.native_group_norm_backward(x.sin(), x, mean, deviation, scale, 2, 4, 16, 2, all_three),
        aten.native_layer_norm_backward(x.sin(), x, [4], row_mean, row_deviation, scale, scale, all_three),
    )


def test_the_backward_ops_of_core_aten():
    inputs = torch.randn(2, 4, 4, 4), torch.randn(4, 4, 3, 3), torch.randn(2, 4, 2, 2)
    found = tg.compile(Function(backward_ops), inputs)(*inputs)
    torch.testing.assert_close(found, backward_ops(*inputs), atol=1e-4, rtol=1e-4)
