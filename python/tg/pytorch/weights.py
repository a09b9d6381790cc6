"""A module's tensors, under the names that its model stores them by."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from .trace import Trace

version_of = operator.attrgetter("_version")
address_of = torch.Tensor.data_ptr


class ModuleTensors:
    """Devices hold copies, so this notices a tensor that was written or replaced. PyTorch hides a write into `.data`."""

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
        # They keep the memory, so that no other tensor gets its address.
        self.aliases = [tensor.detach() for tensor in self.known]
        self.addresses = list(map(address_of, self.known))
        # Those that were made in inference mode have no version.
        self.versioned = [tensor for tensor in self.known if not tensor.is_inference()]
        self.versions = list(map(version_of, self.versioned))

    def changed(self) -> dict[str, torch.Tensor]:
        """Those that are not as they were when last accepted."""
        if (
            all(map(operator.is_, map(dict.get, self.tables, self.keys), self.known))
            and list(map(version_of, self.versioned)) == self.versions
            and list(map(address_of, self.known)) == self.addresses
        ):
            return {}
        versions = zip(self.versioned, self.versions, strict=True)
        written = {id(tensor) for tensor, version in versions if tensor._version != version}
        return {
            name: now
            for name, now, known, address in zip(self.names, self.current(), self.known, self.addresses, strict=True)
            if now is not known or id(now) in written or now.data_ptr() != address
        }
