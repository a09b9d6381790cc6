"""A module's tensors, under the names that its model stores them by."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from .trace import Trace

version_of = operator.attrgetter("_version")


class ModuleTensors:
    """Devices hold copies, so this notices a tensor that was written or replaced. It cannot see a write through `.data`."""

    def __init__(self, trace: Trace, stored_names: Iterable[str]) -> None:
        homes: dict[str, tuple[dict[str, Any], str]] = {name: (trace.constants, name) for name in trace.constants}
        for path, module in trace.module.named_modules(remove_duplicate=False):
            for table in (module._parameters, module._buffers):
                homes.update({f"{path}.{key}" if path else key: (table, key) for key in table})
        self.names = [name for name in stored_names if name in homes]
        self.tables = [homes[name][0] for name in self.names]
        self.keys = [homes[name][1] for name in self.names]
        self.accept()

    def current(self) -> list[Any]:
        return list(map(dict.get, self.tables, self.keys))

    def by_name(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.names, self.current(), strict=True))

    def accept(self) -> None:
        """Takes the tensors to be what the devices have."""
        self.known = self.current()
        # Those that were made in inference mode have no version.
        self.versioned = [tensor for tensor in self.known if not tensor.is_inference()]
        self.versions = list(map(version_of, self.versioned))

    def changed(self) -> dict[str, torch.Tensor]:
        """Those that are not as they were when last accepted."""
        are_the_same = all(map(operator.is_, map(dict.get, self.tables, self.keys), self.known))
        if are_the_same and list(map(version_of, self.versioned)) == self.versions:
            return {}
        written = {
            id(each) for each, version in zip(self.versioned, self.versions, strict=True) if each._version != version
        }
        rows = zip(self.names, self.current(), self.known, strict=True)
        return {name: now for name, now, known in rows if now is not known or id(now) in written}
