"""Follows the data flow of a PyTorch program from call to call."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from edgewise._backends.torch import compat
from edgewise._backends.torch.arrays import dtype_name, host
from edgewise._checks.promotions.flow import MOST_INTEGERS_READ, Flow, Node, kind_of, source


class FlowOfTensors(Flow):
    """Has a node for the present contents of each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes = WeakIdKeyDictionary()

    def node_of(self, tensor: Tensor) -> Node:
        if tensor not in self._nodes:
            node = source(dtype_name(tensor.dtype), tensor.numel(), integers_in(tensor))
            if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                node.origin = "weight"
            self._nodes[tensor] = node
        return self._nodes[tensor]  # type: ignore[no-any-return]

    def record(self, name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        kind = kind_of(name)
        nodes = list(map(self.node_of, _data_among(name, operands)))
        for result in results:
            is_operand = any(result is operand for operand in operands)
            # A cast to the dtype that a tensor has returns that tensor.
            if is_operand and kind == "move" and name not in ("setitem", "copy"):
                continue
            dtype, size = dtype_name(result.dtype), result.numel()
            is_new = not nodes and kind != "ramp"
            node = _created(name, result) if is_new else self.add(kind, nodes, dtype, size)
            # State that is added to in place is still state.
            if is_operand and kind == "add" and nodes[0].origin in ("given", "weight"):
                node.origin = nodes[0].origin
            self._nodes[result] = node
            base = compat.base_of(result)
            if is_operand and base is not result:
                parts = [self.node_of(base), node]
                self._nodes[base] = self.add("move", parts, dtype, base.numel())

    def keep(self, output: Any) -> None:
        if isinstance(output, Tensor) and output in self._nodes:
            self.outputs.append(self._nodes[output])


def _created(name: str, tensor: Tensor) -> Node:
    """The result of a function such as ``zeros``, which reads no other tensor."""
    dtype, size = dtype_name(tensor.dtype), tensor.numel()
    if "empty" in name:
        return Node(dtype, size)
    if tensor.is_floating_point() and "zeros" in name:
        return Node(dtype, size, "zeros")
    # A table that is made anew in each call is no state to add to.
    if tensor.is_floating_point() and size > 1:
        return Node(dtype, size)
    return source(dtype, size, integers_in(tensor))


def _data_among(name: str, operands: list[Tensor]) -> list[Tensor]:
    """Without those that give only a dtype, a shape or indices."""
    if name.endswith("_like") or name.startswith("new_") or name == "one_hot":
        return []
    if name == "copy":
        return operands[1:]
    if name in ("to", "getitem", "gather", "index_select") or name.endswith("_as"):
        return operands[:1]
    return operands


def integers_in(tensor: Tensor) -> NDArray[Any] | None:
    if not dtype_name(tensor.dtype).startswith(("int", "uint")):
        return None
    if tensor.numel() > MOST_INTEGERS_READ or compat.stored_values(tensor) is None:
        return None
    with compat.unobserved():
        return host(tensor)
