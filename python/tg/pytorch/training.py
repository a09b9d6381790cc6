"""What `tg.compile_training` gives."""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from .._model import Plan
from .._native import Error
from .optimizers import STATE, ParamGroup, param_groups, setting, split_by_steps, step_goal
from .program import CPU, Program, modes
from .trace import Arguments, Trace


class StepProgram(NamedTuple):
    program: Program
    # Each has only the params that the loss depends on.
    groups: list[ParamGroup]


class TrainingStep:
    """Each call takes one step, with the settings that the optimizer has then, so schedulers work as usual.

    The module and the optimizer keep the values that they had. Whatever is loaded into either is trained from then on.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        loss_fn: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        clip_grad_norm: float | None,
        options: Mapping[str, Any],
    ) -> None:
        self.module = module
        self.optimizer = optimizer
        self._loss_fn = loss_fn
        self._clip_grad_norm = clip_grad_norm
        self._options = options
        self._programs: dict[Hashable, StepProgram] = {}
        # Only one is loaded. What it writes is on its devices, and what earlier ones wrote is in `_values`.
        self._active: StepProgram | None = None
        self._values: dict[str, torch.Tensor] = {}
        self._steps: dict[str, int] = {}
        self._optimizer_state: object = None
        self._lock = threading.RLock()

    @property
    def plan(self) -> Plan:
        """That of the latest step. It is searched for again, since the cache keeps no report."""
        return next(reversed(self._programs.values())).program.plan()

    def prepare(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> None:
        """Compiles for such a call, and takes no step."""
        with self._lock:
            self._activate(Arguments(args, kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        with self._lock:
            program, groups = self._activate(arguments)
            numbers = []
            for name in program.input_names[len(arguments.tensors) :]:
                _, number, key = name.split(".")
                group = groups[int(number)]
                settings = self.optimizer.param_groups[group.source]
                numbers.append(max(self._counts(group), default=0) + 1 if key == "step" else setting(settings, key))
            scalars = torch.tensor(numbers, dtype=torch.float64, device=CPU).unbind()
            outputs = program.run([*arguments.tensors, *scalars])
            for group in groups:
                if group.rule != "sgd":
                    self._steps.update({name: self._steps.get(name, 0) + 1 for name in group.params})
        # A scheduler warns unless it is told that there was a step.
        self.optimizer._opt_called = True
        return program.trace.rebuild(program.deliver(arguments.tensors, outputs))

    def state_dict(self) -> dict[str, Any]:
        """The trained weights and buffers, as the module's `load_state_dict` takes them."""
        with self._lock:
            self._follow_loads()
            tensors = self._module_names()
            latest = self._latest(tensors.__contains__)
        by_identity = {id(each): latest[name] for name, each in tensors.items() if name in latest}
        state: dict[str, Any] = self.module.state_dict(keep_vars=True)
        for name, own in state.items():
            if isinstance(own, torch.Tensor):
                state[name] = by_identity.get(id(own), own).detach().to(own.device)
        return state

    def optimizer_state_dict(self) -> dict[str, Any]:
        """The optimizer's state and settings, as its `load_state_dict` takes them."""
        with self._lock:
            self._follow_loads()
            latest = self._latest(lambda name: name.startswith("optimizer."))
        names = self._param_names()
        packed: dict[str, Any] = self.optimizer.state_dict()
        packed["state"] = {}
        for own, listed in zip(self.optimizer.param_groups, packed["param_groups"], strict=True):
            for param, number in zip(own["params"], listed["params"], strict=True):
                name = names.get(id(param), "")
                if self._steps.get(name):
                    state = {kind: latest[key] for kind in STATE if (key := f"optimizer.{name}.{kind}") in latest}
                    count = {"step": torch.tensor(float(self._steps[name]))} if "exp_avg" in state else {}
                    packed["state"][number] = count | state
        return packed

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The same as the module's."""
        self.module.load_state_dict(state)

    def load_optimizer_state_dict(self, state: dict[str, Any]) -> None:
        """The same as the optimizer's `load_state_dict`."""
        self.optimizer.load_state_dict(state)

    def _module_names(self) -> dict[str, torch.Tensor]:
        return {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}

    def _param_names(self) -> dict[int, str]:
        return {id(param): name for name, param in self.module.named_parameters()}

    def _counts(self, group: ParamGroup) -> set[int]:
        return {self._steps.get(name, 0) for name in group.params}

    def _latest(self, is_wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
        latest = {name: value.clone() for name, value in self._values.items() if is_wanted(name)}
        if self._active:
            program = self._active.program
            latest.update({name: program.fetch(name) for name in program.written if is_wanted(name)})
        return latest

    def _unload(self) -> None:
        if self._active:
            program = self._active.program
            self._values.update({name: program.fetch(name) for name in program.written})
            program.session = None
            self._active = None

    def _follow_loads(self) -> None:
        """Takes over what has been loaded into the module or the optimizer since the last call."""
        if self._programs:
            program = next(reversed(self._programs.values())).program
            if changed := program.tensors.changed():
                for name in changed:
                    self._values.pop(name, None)
                if self._active:
                    program.store(changed)
                program.tensors.accept()
        # Loading gives an optimizer a new table.
        if self.optimizer.state is not self._optimizer_state:
            self._unload()
            self._optimizer_state = self.optimizer.state
            self._values = {name: self._values[name] for name in self._module_names() if name in self._values}
            self._steps = {}
            for name, param in self.module.named_parameters():
                state = self.optimizer.state.get(param, {})
                kept = {
                    f"optimizer.{name}.{kind}": state[kind].clone() for kind in STATE if state.get(kind) is not None
                }
                if kept:
                    self._values.update(kept)
                    self._steps[name] = int(state.get("step", 1))

    def _activate(self, arguments: Arguments) -> StepProgram:
        if not isinstance(self.module, torch.nn.Module) or not isinstance(self.optimizer, torch.optim.Optimizer):
            raise Error(
                "compile_training takes a module, a function, an optimizer and example arguments, in that order"
            )
        self._follow_loads()
        groups = param_groups(self.optimizer, self._param_names())
        submodules = tuple(self.module.modules())
        key = arguments.skeleton, submodules, modes(submodules), groups
        step = self._programs.get(key)
        if step is None or any(len(self._counts(group)) > 1 for group in step.groups):
            step = self._compile(arguments, split_by_steps(groups, self._steps))
        step.program.check(arguments.tensors)
        if step is not self._active:
            self._unload()
            step.program.load(
                {name: value for name, value in self._values.items() if name in step.program.stored_names}
            )
            for name in step.program.written:
                self._values.pop(name, None)
            self._active = step
            self._programs.pop(key, None)
            self._programs[key] = step
        return step

    def _compile(self, arguments: Arguments, groups: list[ParamGroup]) -> StepProgram:
        trace = Trace(self.module, self._loss_fn, arguments, is_differentiated=True)
        program = Program(trace, arguments.tensors, step_goal(groups, self._clip_grad_norm), self._options)
        written = set(program.written)
        return StepProgram(
            program, [group._replace(params=tuple(filter(written.__contains__, group.params))) for group in groups]
        )
