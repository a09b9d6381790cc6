"""`tg.from_torch`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._model import Model
from .._native import Error
from .optimizers import param_groups, step_goal
from .trace import Arguments, Trace
from .weights import ModuleTensors


def import_module(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    loss_fn: Callable[..., Any] | None,
    optimizer: torch.optim.Optimizer | None,
    clip_grad_norm: float | None,
    options: Mapping[str, Any],
) -> Model:
    goal: Any = "outputs"
    if loss_fn is not None and optimizer is not None:
        names = {id(param): name for name, param in module.named_parameters()}
        goal = step_goal(list(param_groups(optimizer, names)), clip_grad_norm)
    elif loss_fn is not None or optimizer is not None or clip_grad_norm is not None:
        raise Error("a step of training needs both a loss_fn and an optimizer")
    trace = Trace(module, loss_fn, Arguments(args, kwargs), is_differentiated=loss_fn is not None)
    native = trace.model(goal, options)
    return Model(native, ModuleTensors(trace, [name for name, _, _ in native.storage()]).by_name())
