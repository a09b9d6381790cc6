"""PyTorch's own samples of its operators, through `tg.compile`, against eager PyTorch.

A sample belongs to Core ATen if its operator has the name of a Core ATen op, or is one of the functions that reach those
under another name. The status is 1 if any result is wrong, or if under 90% of the Core ATen samples pass.
"""

import argparse
import collections
import copy
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tg
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

# The functions whose Core ATen op has another name.
REACH_CORE = [
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "batch_norm",
    "cdist",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "embedding_bag",
    "fft.irfft",
    "fft.rfft",
    "grid_sample",
    "group_norm",
    "interpolate",
    "layer_norm",
    "log_softmax",
    "max_pool2d",
    "max_pool3d",
    "native_batch_norm",
    "pad",
    "pdist",
    "softmax",
    "to",
]
# These give random or unspecified elements, so only types are compared.
UNSPECIFIED = ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "resize")
LEAST_PASSING = 0.9


def core_names() -> set[str]:
    names = set(REACH_CORE)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and torch.Tag.core in getattr(getattr(torch.ops.aten, name), overload or "default").tags:
            names.add(name)
    return names


class Call(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], sample: Any) -> None:
        super().__init__()
        self.function = function
        self.leaves, self.structure = _pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(copy.deepcopy(leaf) for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = _pytree.tree_unflatten(leaves, self.structure)
        return _pytree.tree_leaves(self.function(*args, **kwargs))


def outcome(info: Any, sample: Any) -> tuple[str, str]:
    call = Call(info.op, sample)
    expected_inputs, inputs = call.tensors(), call.tensors()
    expected = call(*expected_inputs)
    try:
        found = tg.compile(call, inputs)(*inputs)
    except Exception as error:  # noqa: BLE001 (PyTorch's export refuses some, with any kind of exception)
        return "refused", f"{type(error).__name__}: {error}"
    if any(word in info.name for word in UNSPECIFIED) or sample.kwargs.get("dropout_p"):
        found, expected = ([torch.zeros_like(tensor) for tensor in each] for each in (found, expected))
    elif info.name in ("sort", "argsort", "topk") and not sample.kwargs.get("stable"):
        # The order of equal elements is open, so positions are judged by the elements that they pick.
        dim = sample.kwargs.get("dim", (*sample.args, -1, -1)[1 if info.name == "topk" else 0])
        found, expected = ([*each[:-1], sample.input.gather(dim, each[-1])] for each in (found, expected))
    try:
        torch.testing.assert_close((found, inputs), (expected, expected_inputs), atol=1e-4, rtol=1e-4, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return "wrong", str(error)
    return "pass", ""


def samples(info: Any, dtype: torch.dtype, most: int | None) -> Iterator[Any]:
    every = list(info.sample_inputs("cpu", dtype))
    return itertools.islice(every, 0, None, -(-len(every) // most) if most and every else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="these operators, of Core ATen or not")
    parser.add_argument("--dtype", default="float32", help="an operator that lacks it is tried on int64")
    parser.add_argument("--most", type=int, help="so many samples of each operator, evenly spread")
    parser.add_argument("--part", default="0/1", help="such as 1/2, for the second half of the operators")
    options = parser.parse_args()
    os.environ["TG_CACHE_MIB"] = "0"
    warnings.simplefilter("ignore")
    names = set(options.only or core_names())
    infos = [info for info in op_db if info.name.removeprefix("nn.functional.") in names]
    part, parts = map(int, options.part.split("/"))
    totals: collections.Counter[str] = collections.Counter()
    for info in infos[part::parts]:
        supported = [
            dtype for dtype in (getattr(torch, options.dtype), torch.int64) if info.supports_dtype(dtype, "cpu")
        ]
        outcomes = [outcome(info, sample) for dtype in supported[:1] for sample in samples(info, dtype, options.most)]
        totals.update(kind for kind, _ in outcomes)
        for kind in ("wrong", "refused"):
            if causes := [" ".join(cause.split()) for own, cause in outcomes if own == kind]:
                print(f"{info.full_name}: {len(causes)} of {len(outcomes)} {kind}: {causes[0][:260]}", flush=True)
    print(
        f"{len(infos[part::parts])} operators: {totals['pass']} pass, {totals['refused']} are refused, {totals['wrong']} are wrong"
    )
    raise SystemExit(totals["wrong"] > 0 or totals["pass"] < LEAST_PASSING * totals.total())


if __name__ == "__main__":
    main()
