"""What an observer tells the rules about a run, in one form for both frameworks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from edgewise._checks.training.graph import Graph, Model, Value, Weight, Where
from edgewise._checks.training.replay import Tools


@dataclass(eq=False)
class Pass:
    """A forward pass that ended in a loss, which was differentiated."""

    losses: list[Value]
    where: Where
    tools: Tools
    # How many updates came before it.
    updates: int
    # Known in JAX, where the gradient is taken within the step.
    learner: "Learner | None" = None
    # The same in each pass with this loss of this model.
    subject: Hashable = None
    # In how many earlier updates its loss was seen. None for a later micro-batch of an update.
    visit: int | None = None
    # Whether its weights are known to be those that the last update made.
    continues: bool = True
    # Work that several rules share, by the function that does it.
    shared: dict[Any, Any] = field(default_factory=dict)

    def is_probed(self, again: int = 3) -> bool:
        """Whether a rule should replay it, which costs several forward passes.

        That is due at once, and `again` a few updates later, when weights that start at zero have
        moved. Rules choose different updates for that, so that no step bears the whole cost.
        """
        return self.visit in (0, again)

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.losses)

    @property
    def models(self) -> set[Model]:
        return {node.model for node in self.graph.nodes if node.model}


class Clip(NamedTuple):
    where: Where
    limit: float
    # Whether any gradient was waiting for its update, and the loss scale that it still had.
    has_gradients: bool
    scale: float = 1.0


@dataclass(eq=False)
class Learner:
    """What the run has shown of one optimizer, or of one hand-written update."""

    where: Where
    weights: list[Weight]
    updates: int = 0
    # How many backward passes gave it gradients before its first update.
    idle_passes: int = 0
    # How many updates in a row a loss scaler has skipped, and its scale since.
    skipped: int = 0
    scale: float = 1.0
    # None where the learning rate cannot be read.
    has_learning_rate: bool | None = None
    # Its weights that no model has, and those of a model that no optimizer holds.
    orphans: list[Weight] = field(default_factory=list)
    strays: list[Weight] = field(default_factory=list)
    # Strays that their model does not list among its parameters.
    unregistered: list[Weight] = field(default_factory=list)
    # The op that computes new weights, if the step does not return them.
    unreturned: Where | None = None
    # Whether the loss does not depend on the argument that ``jax.grad`` differentiates.
    is_loss_constant: bool = False
    # How many steps in a row have started from the very arrays that the step before did.
    restarts: int = 0


@dataclass
class Update:
    where: Where
    learner: Learner
    # The models whose weights it updates, less those that are known to be in train mode.
    models: set[Model] = field(default_factory=set)
    # None where gradients are values, as in JAX, and cannot go stale or be cleared.
    stale: list[Weight] | None = None
    # For each backward pass whose gradients were cleared: where it ran, and where they were.
    lost: list[tuple[Where, Where]] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)


class Nonfinite(NamedTuple):
    """A test of the loss, the gradients or the weights."""

    where: Where
    # What is not finite, such as "the loss". Empty if all is.
    what: str = ""
    # Where a replay can find its origin.
    value: Value | None = None
    tools: Tools | None = None
    # The numbers of the updates between which it appeared. The second is zero if it is unknown.
    between: tuple[int, int] | None = None


class Replica(NamedTuple):
    """Checksums from one rank or device."""

    weights_before: Sequence[Hashable]
    weights_after: Sequence[Hashable]
    batches: Sequence[Hashable]


class Replicas(NamedTuple):
    where: Where
    weights: Sequence[Weight]
    # Its own comes first.
    all: list[Replica]
    updates: int


class Outcome(NamedTuple):
    """A learner at the end of the run."""

    learner: Learner
    # Whether the script came to its own end.
    is_complete: bool
