"""Records a run in float64 as a graph: a node for each array, with a summary of its values.

A leaf is an array that no op of the run made: an input, a weight or a table. A `Reading` can change
leaves and constants as they are read, to see what their rounding explains.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence.summary import Summary, is_numeric, is_round, summarize
from edgewise._core.backend import Backend
from edgewise._core.dtypes import FLOAT32, PRECISIONS, Precision, narrowest
from edgewise._core.location import Site
from edgewise._core.makers import Makers
from edgewise._core.ops import Kind, WideOp
from edgewise._core.undo.journal import Journal

_NOTHING = summarize(np.zeros(0))
# How far a kernel that cannot run in float64 may be off, in its dtype's epsilons.
_KERNEL_EPS = 2


@dataclass(eq=False)
class Node:
    index: int
    # The op's name, its number in the run, and which of its outputs this is. None for a leaf.
    op: str
    origin: tuple[int, int] | None
    parents: tuple["Node", ...]
    shape: tuple[int, ...]
    # As the program has it.
    dtype: str
    summary: Summary = _NOTHING
    kind: Kind = ""
    is_draw: bool = False
    # Whether a gradient went into it, and whether it was then used outside the backward pass.
    has_gradient: bool = False
    is_update: bool = False
    # The op's operands that are single numbers from the source, by position.
    constants: dict[int, float] = field(default_factory=dict)
    site: Site | None = None
    # Of a leaf: the summary before any `Reading`, the array if the call holds it, and its name.
    key: object = None
    array: Any = None
    name: str = ""

    @property
    def is_leaf(self) -> bool:
        return self.origin is None

    @property
    def is_move(self) -> bool:
        return self.kind in ("move", "cast")

    @property
    def is_floating(self) -> bool:
        return self.dtype.startswith(("float", "bfloat", "complex"))

    @property
    def is_telling(self) -> bool:
        return self.is_floating and self.summary.is_telling

    def __repr__(self) -> str:
        return f"<{self.index} {self.op or self.name} {self.shape}>"


@dataclass(frozen=True)
class Reading:
    # By a leaf's key: the dtype to round it to.
    rounded: dict[object, str] = field(default_factory=dict)
    # What to read in place of a constant.
    constants: dict[float, float] = field(default_factory=dict)
    # With a seed, these leaves and constants are moved by that share of their size, at most.
    seed: int | None = None
    shaken: dict[object, float] = field(default_factory=dict)

    def shake(self, values: NDArray[Any], eps: float) -> NDArray[Any]:
        """As with rounding, equal values move alike, and whole numbers stay."""
        real = values.real
        with np.errstate(invalid="ignore"):
            phase = np.abs(real) * (7919.371 + 1223.637 * (self.seed or 0)) * 1009 % 2 - 1
            moved = values * (1 + eps * (phase + np.sign(phase)) / 2)
        return np.where(real == np.round(real), values, moved)


class Recorder:
    """The observer. Subclasses look at more."""

    asks_for_sites = True

    def __init__(self, backend: Backend, journal: Journal, reading: Reading) -> None:
        self.arrays, self.flow, self.journal = backend.arrays, backend.flow, journal
        self.reading, self._makers = reading, Makers(backend)
        self.nodes: list[Node] = []
        # Each with the precision that it was given in.
        self.constants: dict[float, Precision] = {}
        self.has_kernels = False
        self.step = 0
        # By the id of an array that the call holds. A side hands these on from run to run.
        self.known: dict[tuple[int, str], Summary] = {}
        self._leaves: dict[int, Node] = {}

    def __call__(self, op: WideOp) -> Any:
        self.step += 1
        read, others = dict[int, list[Node]](), dict[int, Any]()
        narrow = op.narrow.operands
        for position in self.flow.positions_read(op)[: len(narrow)]:
            if is_numeric(self.arrays, operand := op.operands[position]):
                read[position], other = self._read(op, operand, narrow[position])
                if other is not operand:
                    others[position] = other
        if others:
            self.flow.give(op, others)
        result = op.run()
        if op.is_opaque:
            result = self._of_kernel(op, result)
        self._note(op, op.outputs(result), read)
        return result

    def look(self, node: Node, values: Callable[[], NDArray[Any]]) -> None:
        node.summary = summarize(values())

    def makers_of(self, item: Any) -> list[Node]:
        return [self.nodes[number - 1] for number in self._makers.all(item)]

    def _read(self, op: WideOp, operand: Any, narrow: Any) -> tuple[list[Node], Any]:
        """The nodes that an operand comes from, and what the op gets for it."""
        if makers := self.makers_of(operand):
            return makers, operand
        whole = self.flow.whole(self.journal, narrow)
        is_held = hasattr(whole, "dtype") and self.journal.is_old(whole)
        if not is_held and math.prod(getattr(whole, "shape", ())) == 1:
            return [], self._constant(op, operand, narrow)
        leaf = self._leaves.get(id(whole)) or self._leaf(op, whole, is_held)
        if dtype := self.reading.rounded.get(leaf.key):
            operand = self.flow.rounded(operand, dtype)
        if eps := self.reading.shaken.get(leaf.key):
            operand = self.flow.edited(operand, lambda values: self.reading.shake(values, eps))
        return [leaf], operand

    def _leaf(self, op: WideOp, array: Any, is_held: bool) -> Node:
        known, host = self.known if is_held else {}, self.arrays.host
        leaf = Node(len(self.nodes), "", None, (), tuple(array.shape), self.arrays.dtype_of(array))
        if (id(array), "") not in known:
            known[id(array), ""] = summarize(host(array))
        leaf.key = known[id(array), ""].key
        dtype = self.reading.rounded.get(leaf.key, "")
        if (id(array), dtype) not in known:
            known[id(array), dtype] = summarize(host(self.flow.rounded(array, dtype)))
        leaf.summary = known[id(array), dtype]
        self.nodes.append(leaf)
        if is_held:
            leaf.array, self._leaves[id(array)] = array, leaf
        self.look_at_leaf(leaf, lambda: host(array))
        return leaf

    def look_at_leaf(self, node: Node, values: Callable[[], NDArray[Any]]) -> None:
        pass

    def _constant(self, op: WideOp, operand: Any, narrow: Any) -> Any:
        # Among the arguments of other ops, a number may be a size or a probability.
        is_setting = isinstance(operand, float) and not op.is_pointwise and "full" not in op.name
        if is_setting or not self.arrays.is_floating(operand):
            return operand
        value = self.arrays.host(operand).item()
        if isinstance(value, complex):
            return operand
        # A number of Python's may have been rounded to float32 by whoever wrote it down.
        own = narrowest([self.arrays.dtype_of(narrow)])
        self.constants[value] = max(own, self.constants.get(value, own), key=lambda p: p.eps)
        new = self.reading.constants.get(value, value)
        if (eps := self.reading.shaken.get(value)) and not is_round(value):
            new = self.reading.shake(np.asarray(new), eps).item()
        if new == value or value != value:
            return operand
        return self.flow.edited(operand, lambda values: np.full_like(values, new))

    def _of_kernel(self, op: WideOp, result: Any) -> Any:
        """It ran in its own dtypes, so its results are rounded as a leaf is."""
        self.has_kernels = True
        if self.reading.seed is None:
            return result
        eps = _KERNEL_EPS * narrowest(op.dtypes).eps
        shaken = {
            position: self.flow.edited(output, lambda values: self.reading.shake(values, eps))
            for position, output in enumerate(op.outputs(result))
            if self.arrays.is_array(output) and self.arrays.dtype_of(output) in PRECISIONS
        }
        return self.flow.with_outputs(op, result, shaken)

    def _note(self, op: WideOp, outputs: list[Any], read: dict[int, list[Node]]) -> None:
        dtypes = op.dtypes
        template = Node(0, op.name, None, (), (), "", kind=op.kind, is_draw=op.is_random)
        template.site = op.site() if self.asks_for_sites else None
        follows = any(maker.has_gradient for makers in read.values() for maker in makers)
        template.has_gradient = follows or op.is_backward
        template.is_update = follows and not op.is_backward
        for position, makers in read.items():
            is_spelled_out = all(m.is_move and m.constants and not m.parents for m in makers)
            is_number = not getattr(operand := op.operands[position], "shape", ())
            if is_spelled_out and is_number and self.arrays.dtype_of(operand) == "float64":
                template.constants[position] = float(self.arrays.host(operand))
        for position, output in enumerate(outputs):
            if not is_numeric(self.arrays, output):
                continue
            parents = (node for i in op.positions_for(position) for node in read.get(i, ()))
            dtype = dtypes[position] if position < len(dtypes) else self.arrays.dtype_of(output)
            node = replace(
                template,
                index=len(self.nodes),
                origin=(self.step, position),
                parents=tuple(dict.fromkeys(parents)),
                shape=tuple(getattr(output, "shape", ())),
                dtype=dtype,
            )
            self.nodes.append(node)
            self._makers.set(output, node.index + 1)
            self.look(node, partial(self.arrays.host, output))

    @cached_property
    def eps_of_exports(self) -> float:
        """Of the arrays that may have left for Python or NumPy: scalars, and what no op read."""
        read = {parent for node in self.nodes for parent in node.parents}
        ends = (n for n in self.nodes if n not in read or (n.summary.size == 1 and not n.is_leaf))
        return narrowest(node.dtype for node in ends).eps

    @property
    def precision(self) -> Precision:
        """Of the least precise array in the run."""
        dtypes = {node.dtype for node in self.nodes}
        return narrowest(dtypes) if dtypes & PRECISIONS.keys() else FLOAT32
