"""The data flow of a training step, in one form for both frameworks.

A recorder turns each op of the op stream into a `Node`. The graph keeps the weights and the batch,
but no activation, so `replay` recomputes any value that a rule needs.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from edgewise._core.location import Frame, Location, Site, current_stack, users_frames

# What an op is to a model. Each framework has one table, in its `roles.py`.
#   move, reshape, expand, unsqueeze, detach    rearrange or convert values, and compute none
#   fresh        makes an array like its input, and reads none of that input's values
#   lookup       takes rows or elements by an integer index
#   product      a matrix product or a convolution
#   softmax      any step of one. `log_softmax` is any step of that or of a logsumexp.
#   nll          picks a log-probability by its label
#   loss         any other built-in loss
#   coin         a Bernoulli sample that may or may not be a dropout
Role = Literal[
    "move", "reshape", "expand", "unsqueeze", "detach", "fresh", "lookup", "product", "attention",
    "recurrent", "reduction", "batch_norm", "softmax", "log_softmax", "sigmoid", "log", "nll",
    "loss", "pointwise", "coin", "",
]  # fmt: skip
MOVES = ("move", "reshape", "expand", "unsqueeze", "detach")

HIDDEN = (
    "part of the forward pass ran where edgewise cannot see its ops: in a custom kernel, on "
    "another thread, or in code that was compiled before the check began (call "
    "`torch.compiler.reset()`)"
)

next_number = itertools.count().__next__


class Where(NamedTuple):
    op: str
    # The user's line, and then its callers.
    lines: tuple[Location, ...]

    @classmethod
    def of(cls, op: str, frames: Iterable[Frame]) -> "Where":
        return cls(op, Site(op, users_frames(frames)).lines)


def here(op: str) -> Where:
    return Where.of(op, current_stack())


@dataclass(eq=False)
class Weight:
    """What the run has shown of one weight so far."""

    # Empty if it is not known.
    name: str
    dtype: str
    shape: tuple[int, ...]
    # Whether an update was given a gradient for it that is not zero.
    has_gradient: bool = False
    has_moved: bool = False
    is_read_by_a_model: bool = False

    def __str__(self) -> str:
        return f"`{self.name}`" if self.name else f"a weight of shape {self.shape}"


@dataclass(eq=False)
class Model:
    """The outermost module around an op, or in JAX the step that it is part of."""

    # The name of a class of its layers that acts differently in eval mode, if it has one.
    layer_with_modes: str = ""
    # The first call of its ``eval`` since its last pass in train mode that was looked at.
    put_in_eval_mode_at: Where | None = None


@dataclass(eq=False, slots=True)
class Memory:
    """What the views of one PyTorch tensor share."""

    last_write: "Value | None" = None
    # Whether it was allocated, and no op has written to it.
    is_blank: bool = False
    is_of_weight: bool = False
    is_of_buffer: bool = False


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """An array, as one op left it."""

    shape: tuple[int, ...]
    is_floating: bool
    node: "Node | None" = None
    # Which of the node's outputs it is.
    index: int = 0
    # Set where a replay starts: for weights, buffers, and data as it enters the model.
    array: Any = None
    weight: Weight | None = None
    from_weights: bool = False
    from_data: bool = False
    has_gradient: bool = False
    # Whether it is data that has not entered the model.
    is_outside: bool = False
    is_sparse: bool = False
    memory: Memory | None = None
    # Why a replay cannot compute it.
    obstacle: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_activation(self) -> bool:
        return self.from_weights and self.from_data and self.is_floating

    @property
    def is_weight_like(self) -> bool:
        """A weight, or something made of weights alone, such as its transpose."""
        return self.from_weights and not self.from_data

    @property
    def is_made_by_layer(self) -> bool:
        return bool(self.node and self.node.is_layer and self.shape)

    @property
    def role(self) -> Role:
        return self.node.role if self.node else ""


@dataclass(eq=False, slots=True)
class Node:
    """One op."""

    name: str
    role: Role
    inputs: tuple[Value, ...]
    # From arrays for its inputs to its outputs.
    run: Callable[[Sequence[Any]], Sequence[Any]]
    # Gives the raw call stack. Lines are worked out only for a finding.
    frames: Callable[[], Iterable[Frame]]
    # The framework's function that it is a step of, such as ``kl_div``.
    function: str = ""
    # The lines within compiled code, which has no frames of its own.
    compiled_lines: tuple[Location, ...] = ()
    # Earlier writes to the memory of its inputs, and the memory that it writes to.
    after: tuple[Value, ...] = ()
    writes: tuple[Memory, ...] = ()
    is_random: bool = False
    # Whether it is an active dropout, or a batch norm that updates its running statistics.
    is_training_only: bool = False
    # The state of its random generator. In JAX that is among its inputs.
    random_state: bytes | None = None
    # How many turns of a compiled loop give it the very same key.
    same_key_turns: int = 1
    # The label that an `nll` leaves out.
    ignored_label: int | None = None
    model: Model | None = None
    # None in JAX, which has no modes.
    is_in_eval_mode: bool | None = None
    # Whether it led to a loss that was differentiated.
    is_trained: bool = False
    number: int = field(default_factory=next_number)

    @property
    def users_frames(self) -> tuple[Frame, ...]:
        return users_frames(self.frames())

    @property
    def line(self) -> Hashable:
        """Equal for the ops of one call in the user's code, and cheaper than `where`."""
        return self.users_frames, self.compiled_lines

    @property
    def where(self) -> Where:
        around = Where.of(self.name, self.frames()).lines
        return Where(self.name, tuple(dict.fromkeys((*self.compiled_lines, *around))))

    @property
    def is_layer(self) -> bool:
        """Whether it multiplies its input by a weight, as a linear layer or a convolution does."""
        if self.role not in ("product", "attention", "recurrent"):
            return False
        has_weight = any(x.is_weight_like and len(x.shape) > 1 for x in self.inputs)
        return has_weight and not all(x.is_weight_like for x in self.inputs)

    def output(self, index: int, shape: Sequence[int], is_floating: bool) -> Value:
        value = Value(tuple(shape), is_floating, self, index)
        self.pass_on_to(value)
        return value

    def pass_on_to(self, value: Value) -> None:
        """Gives an output what follows from the inputs."""
        sources = () if self.role == "fresh" else (*self.inputs, *self.after)
        value.from_weights = any(x.from_weights for x in sources)
        value.from_data = any(x.from_data for x in sources)
        is_differentiable = value.is_floating and self.role != "detach"
        value.has_gradient = is_differentiable and any(x.has_gradient for x in sources)


def unmoved(value: Value) -> Value:
    """What `value` is a rearranged or converted copy of."""
    while value.node and value.role in MOVES and value.array is None:
        sources = [x for x in value.node.inputs if x.is_floating == value.is_floating]
        if len(sources) != 1:
            break
        value = sources[0]
    return value


def upstream(
    ends: Iterable[Value], goes_past: Callable[[Value], bool] = lambda value: value.array is None
) -> dict[Value, None]:
    """`ends` and all that they depend on, back to the values that it does not go past."""
    found: dict[Value, None] = {}
    stack = list(ends)
    while stack:
        if (value := stack.pop()) not in found:
            found[value] = None
            if value.node and goes_past(value):
                stack += (*value.node.inputs, *value.node.after)
    return found


class Graph:
    """The ops that lead from the weights and the batch to `ends`, in the order that they ran."""

    def __init__(self, ends: Iterable[Value]) -> None:
        self.ends = list(ends)
        self.values = upstream(self.ends)
        self.outputs: dict[Node, list[Value]] = defaultdict(list)
        for value in self.values:
            if value.node and value.array is None:
                self.outputs[value.node].append(value)
        self.nodes = sorted(self.outputs, key=lambda node: node.number)
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in (*node.inputs, *node.after):
                self.readers[value].append(node)

    @property
    def obstacle(self) -> str:
        return next((value.obstacle for value in self.values if value.obstacle), "")

    def downstream(
        self, start: Iterable[Value], enters: Callable[[Node], bool] = lambda _: True
    ) -> Iterator[Node]:
        """The nodes that depend on `start`. A node that fails `enters` is the last on its path."""
        reached = set(start)
        for node in self.nodes:
            if not reached.isdisjoint((*node.inputs, *node.after)):
                yield node
                if enters(node):
                    reached.update(self.outputs[node])
