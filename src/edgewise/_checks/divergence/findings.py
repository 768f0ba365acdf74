"""The parts of a report: a suspect line, and the gap in each of its measures."""

from dataclasses import dataclass
from typing import Literal

from edgewise._core.location import Location, short_place
from edgewise._core.report import listed


@dataclass(frozen=True, kw_only=True)
class Suspect:
    """An operation on one side, and what it computed.

    Attributes:
        side: ``"reference"`` or ``"candidate"``.
        filename: The file.
        lineno: The line. For a built-in derivative it is the line of the forward operation.
        op: The operation.
        callers: The `Location` of each call that led there, innermost first.
        module: The path of the PyTorch module, or JAX's named scopes.
        steps: The step of each JAX loop around the operation, outermost first.
        shape: Of its result, where that was recorded.
        values: The elements of that result with the largest magnitudes, in float64.
        constants: The single numbers that the line computes with, such as an epsilon.
        source: The text of the line. From a trace, as it read when that was saved.
    """

    side: Literal["reference", "candidate"]
    filename: str
    lineno: int
    op: str
    callers: tuple[Location, ...] = ()
    module: str = ""
    steps: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    values: tuple[float, ...] = ()
    constants: tuple[float, ...] = ()
    source: str = ""


@dataclass(frozen=True, kw_only=True)
class Gap:
    """The output in which the two are furthest apart.

    Attributes:
        output: Its name.
        size: The largest difference of two elements, over the larger of their magnitudes plus
            the magnitude of a typical element. It is 1 for integers or text that differ.
        index: Where that is.
        reference: The reference's value there.
        candidate: The candidate's.
        rtol: With `atol`, a tolerance that all floating-point outputs meet as the two run, with
            a factor of two or more to spare. Zero unless the verdict is ``"same"``.
        atol: See `rtol`.
        typical: The magnitude of a typical element, masks aside.
        texts: For integers, Booleans and text, how each side's value is written.
        in_float64: Whether these are the values of the runs in float64, or those as the two run.
    """

    output: str
    size: float
    index: tuple[int, ...]
    reference: float
    candidate: float
    rtol: float = 0.0
    atol: float = 0.0
    typical: float = 0.0
    texts: tuple[str, str] | None = None
    in_float64: bool = False


@dataclass(frozen=True)
class Tolerance:
    """With which ``assert_close`` passes for one output, with a factor of two to spare.

    Attributes:
        output: Its name.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        typical: The magnitude of a typical element, masks aside.
    """

    output: str
    rtol: float
    atol: float
    typical: float


@dataclass(frozen=True, kw_only=True)
class LogitGap:
    """What the difference does to the model's predictions, as the two run.

    Attributes:
        output: The result that was read as logits, or as the log-probabilities of sampled tokens
            or actions.
        largest_change: Of any log-probability, in nats.
        count: How many positions or samples there are.
        axis: For logits, the one that holds the classes.
        top_agreement: For logits, the share of positions at which the top choice is the same.
        kl_divergence: For logits, KL(reference, candidate) in nats, averaged over the positions.
        ratios: For samples, the smallest and the largest ``exp(candidate - reference)``.
    """

    output: str
    largest_change: float
    count: int
    axis: int = -1
    top_agreement: float | None = None
    kl_divergence: float | None = None
    ratios: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class ModuleGap:
    """The error that one module of the candidate adds.

    Attributes:
        module: The path of the PyTorch module, or JAX's named scopes. It may be empty.
        weights: Those that it reads, and that are not the same on both sides.
        filename: The file of the line that computes its output.
        lineno: That line.
        steps: The step of each JAX loop around it, outermost first.
        position: Its place among these modules in the order of the run, from 0.
        error: The norm of its output's error over that of the output, when it is given the
            reference's input. Against a trace, the relative change of its weights instead.
        share: How far that error alone moves the result, over how far the whole candidate moves
            it. None if that was not measured.
    """

    module: str
    weights: tuple[str, ...]
    filename: str
    lineno: int
    steps: tuple[int, ...]
    position: int
    error: float
    share: float | None

    @property
    def name(self) -> str:
        """As the report calls it."""
        line = short_place(Location(self.filename, self.lineno))
        if self.module:
            is_its_own = len(self.weights) == 1 and self.weights[0].startswith(f"{self.module}.")
            name = self.weights[0] if is_its_own else self.module
        else:
            name = f"{listed(self.weights)} at {line}" if self.weights else line
        return f"{name}, loop step {', '.join(map(str, self.steps))}" if self.steps else name
