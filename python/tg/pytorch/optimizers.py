"""Reads an optimizer of `torch.optim` as the importer's groups of params."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._native import Error

# What each rule keeps for a param, besides the count of its steps.
STATE = ("momentum_buffer", "exp_avg", "exp_avg_sq")
UNSUPPORTED = ("amsgrad", "differentiable")


class ParamGroup(NamedTuple):
    """Params that have all their settings in common, and that require a gradient."""

    # Its position among the optimizer's groups.
    source: int
    params: tuple[str, ...]
    rule: str
    maximize: bool


def rule_of(optimizer: torch.optim.Optimizer, settings: Mapping[str, Any]) -> str:
    for option in UNSUPPORTED:
        if settings.get(option):
            raise Error(f"the optimizer's option {option} is not supported")
    kind = type(optimizer)
    if kind is torch.optim.SGD:
        return "sgd" if settings["momentum"] == 0 else "nesterov" if settings["nesterov"] else "momentum"
    if kind is torch.optim.Adam or kind is torch.optim.AdamW:
        return "adamw" if settings.get("decoupled_weight_decay", kind is torch.optim.AdamW) else "adam"
    raise Error(f"the optimizer {kind.__name__} is not supported; SGD, Adam and AdamW of torch.optim are")


def param_groups(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> tuple[ParamGroup, ...]:
    """`names` has that of each parameter of the module, by its `id`."""
    groups = []
    for source, settings in enumerate(optimizer.param_groups):
        trained = [param for param in settings["params"] if param.requires_grad]
        for param in trained:
            if id(param) not in names:
                raise Error(
                    f"group {source} of the optimizer has a parameter of {list(param.shape)} that the module has not"
                )
            if param._backward_hooks or param._post_accumulate_grad_hooks:
                raise Error(f'"{names[id(param)]}" has a hook on its gradient, which is not supported')
        params = tuple(dict.fromkeys(names[id(param)] for param in trained))
        groups.append(ParamGroup(source, params, rule_of(optimizer, settings), bool(settings["maximize"])))
    return tuple(groups)


def split_by_steps(groups: tuple[ParamGroup, ...], steps: Mapping[str, int]) -> list[ParamGroup]:
    """A group has one count of steps, but a param that was frozen for a while has taken fewer."""
    parts = []
    for group in groups:
        for count in sorted({steps.get(name, 0) for name in group.params}):
            parts.append(group._replace(params=tuple(name for name in group.params if steps.get(name, 0) == count)))
    return parts


def step_goal(groups: list[ParamGroup], clip_grad_norm: float | None) -> dict[str, Any]:
    if clip_grad_norm is not None and not 0 < clip_grad_norm < float("inf"):
        raise Error(f"clip_grad_norm is {clip_grad_norm}, but must be positive and finite")
    listed = [{"params": group.params, "rule": group.rule, "maximize": group.maximize} for group in groups]
    return {"step": {"groups": listed, "clip": clip_grad_norm}}


def setting(settings: Mapping[str, Any], name: str) -> float:
    return float(settings["betas"][int(name[-1]) - 1] if name.startswith("beta") else settings[name])
