"""What a backend offers to the checks, and how the one for a call is found."""

import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, Protocol, cast

from numpy.typing import NDArray

from edgewise._core.call import Call
from edgewise._core.dtypes import Precision
from edgewise._core.journal import Journal
from edgewise._core.location import Location, Site
from edgewise._core.loss import Grad
from edgewise._core.ops import Observer, Tags
from edgewise._core.outputs import Outputs
from edgewise._core.places import first_of_each
from edgewise._core.report import Unchecked
from edgewise._core.steps import Sentry
from edgewise._core.vectors import Flat, Leaf, Space, Values, Vector

Mode = Literal["reverse", "forward"]

# The name of each framework's array type.
_FRAMEWORKS = {"jax": "Array", "torch": "Tensor"}


class Arrays(Protocol):
    """Reads a framework's arrays, and NumPy's and Python's numbers too."""

    def is_array(self, item: Any) -> bool: ...

    def is_floating(self, item: Any) -> bool: ...

    def is_finite(self, item: Any) -> bool:
        """Decided on the array's device. True for whatever is not in floating point."""

    def dtype_of(self, item: Any) -> str: ...

    def is_whole(self, item: Any) -> bool:
        """Whether it holds integers."""

    def host(self, item: Any) -> NDArray[Any]:
        """As a NumPy array, with a float of fewer than 32 bits held in float32."""

    def flat(self, item: Any) -> Any:
        """As a real vector, which may share its memory: of PyTorch on its device, or of NumPy."""

    def filled(self, item: Any, mask: NDArray[Any], value: float) -> Any:
        """A copy on the host, with `value` wherever `mask` is true."""


class Devices(Protocol):
    """Asks about accelerators. Each is whatever `accelerator_of` returns."""

    def accelerator_of(self, item: Any) -> Hashable | None:
        """None for an array on the host, and for anything that is no array."""

    def may_use_accelerator(self, journal: Any) -> bool:
        """False only if the call, which has run, is sure to stay on the host."""

    def memory_of(self, array: Any) -> tuple[Any, int]:
        """An object that lives as long as the array's memory, and how many elements that holds."""

    def elements_in(self, array: Any) -> int: ...

    def has_float64(self, device: Any) -> bool: ...

    def free_bytes(self, device: Any) -> int | None:
        """None if the device does not tell."""


class Flow(Protocol):
    """For an observer of a run in float64 that follows values from op to op, and changes some."""

    def positions_read(self, op: Any) -> range:
        """Of the operands whose values go into the results."""

    def whole(self, journal: Any, item: Any) -> Any:
        """The array of the call's that `item` is a view of, or else `item`."""

    def rounded(self, item: Any, dtype: str) -> Any:
        """With no more digits than that dtype holds, but in its own dtype."""

    def edited(self, item: Any, edit: Callable[[NDArray[Any]], NDArray[Any]]) -> Any:
        """An array like `item`, with what `edit` makes of its values."""

    def give(self, op: Any, operands: dict[int, Any]) -> None:
        """Replaces the operands at these positions, before the op runs."""

    def with_outputs(self, op: Any, result: Any, outputs: dict[int, Any]) -> Any:
        """The result, with other values for the outputs at these positions."""


class Spans(Protocol):
    """A call that has compiled code, with a choice of how much of that is compiled."""

    # Each operation in compiled code that a run has met so far, in order.
    sites: list[Site]

    def run(self, span: range) -> Outputs:
        """With only the operations at these positions compiled, within `journal.undoing`."""


class Backend(Protocol):
    """The package of one framework."""

    name: str
    arrays: Arrays
    devices: Devices
    flow: Flow
    # Whether compiled code may draw other random numbers than the same code run op by op.
    compiler_changes_draws: bool
    Journal: Callable[[Call], Journal]
    Sentry: Callable[[], Sentry]
    Spans: Callable[[Any, Grad], Spans]
    Tags: Callable[[], Tags]
    variants: Callable[[Any], "Variants"]

    def differentiate(self, journal: Any, grad: Grad, observer: Observer | None) -> Outputs:
        """Runs the call and its backward pass, within `journal.undoing`."""

    def run_in_float64(self, journal: Any, grad: Grad, observer: Observer | None) -> Outputs:
        """Runs the call in float64, with `grad` its backward pass too, within `journal.undoing`.

        The observer gets each op as a `WideOp`, and no views. The outputs are in float64, and
        each has the `dtype` that the program gave it.
        """

    def subject(self, call: Call, mode: Mode) -> AbstractContextManager["Subject"]: ...


def backend_for(call: Call, framework: str | None) -> Backend:
    return backend_named(_framework_of(call) if framework is None else framework)


def backend_named(framework: str) -> Backend:
    if framework not in _FRAMEWORKS:
        raise ValueError(f"framework must be 'jax', 'torch' or None, got {framework!r}")
    if find_spec(framework) is None:
        raise ModuleNotFoundError(
            f"framework={framework!r} needs {framework}: install edgewise[{framework}]"
        )
    return cast(Backend, import_module(f"edgewise._backends.{framework}"))


def _framework_of(call: Call) -> str:
    # A framework that was never imported can have made no array.
    types = {n: getattr(sys.modules[n], t) for n, t in _FRAMEWORKS.items() if sys.modules.get(n)}
    found = first_of_each(types, call)
    if len(found) > 1:
        raise TypeError(
            f"expected arrays of one framework, got a JAX array in {found['jax']} and a "
            f"tensor in {found['torch']}; if fn converts between them, pass framework="
        )
    if found:
        return next(iter(found))
    if not any(map(find_spec, _FRAMEWORKS)):
        raise TypeError(
            "expected a JAX array or a PyTorch tensor, but neither framework is installed: "
            "install edgewise[jax] or edgewise[torch]"
        )
    raise TypeError(
        f"expected a JAX array or a PyTorch tensor among the arguments, got {call.summary}; "
        "convert them, or pass framework='jax' or framework='torch'"
    )


class Program(Protocol):
    """One way to run the function. Every run starts from the same state and random draws."""

    @property
    def precision(self) -> Precision:
        """Of its least precise arithmetic."""

    def value(self, x: Values) -> Vector: ...

    def vjp(self, x: Values, cotangent: Vector, strided: bool) -> list[Flat]:
        """In the program's dtypes. `strided` asks for a cotangent that is not row-major."""

    def jvp(self, x: Values, tangent: Values) -> Vector: ...

    def narrowest_in_rule(self) -> Precision:
        """Of a shadow: the least precise arithmetic that the function's own derivative has."""

    def rounding(self) -> "Program":
        """A shadow that rounds each result as the function itself does, but never overflows."""


class Subject(Protocol):
    """A call whose derivative is to be checked."""

    inputs: list[Leaf]
    outputs: list[Leaf]
    # Of two runs, to see whether they agree.
    results: tuple[Vector, Vector]
    # Whether its device has that dtype.
    has_float64: bool
    unchecked: list[Unchecked]
    notes: list[str]

    @property
    def journal(self) -> Journal: ...

    @property
    def space(self) -> Space: ...

    @property
    def native(self) -> Program:
        """The function as the user runs it."""

    def shadows(self) -> Iterator[Program]:
        """The same function in wider arithmetic, best first. Any of them may fail to run."""

    def derivative(self, seed: Vector) -> "Subject":
        """The derivative as a function of the inputs and then of `seed`, a cotangent or tangent."""

    @property
    def may_use_tf32(self) -> bool:
        """By what is known so far of the function and its derivative, as they run."""

    def without_tf32(self) -> "Subject | None":
        """The same call with every product in full float32. None if some cannot be reached."""

    @property
    def iterates(self) -> bool:
        """Whether it has a loop that stops when a test of its values passes."""

    def differentiated_value(self) -> Vector:
        """What the function returns while it is differentiated."""

    def custom_rules(self) -> list[Location]:
        """Where the derivative rules that the user wrote for this call are."""

    def cuts(self) -> dict[Location, Callable[[], Program]]:
        """The user's ``detach`` or ``stop_gradient`` calls, each with the function without it."""


class Compiled(Protocol):
    def run(self) -> Outputs:
        """With every array on the host."""

    def code(self) -> str: ...


class Variants(Protocol):
    """One function, compiled with any choice of its debug statements."""

    statements: list[Site]
    unchecked: list[Unchecked]

    def compile(self, kept: Collection[int]) -> Compiled:
        """With only the statements at these positions."""

    def run_afresh(self) -> Outputs:
        """With no statement, from a new trace, in case the function's Python code varies."""

    def run_eagerly(self) -> Outputs: ...

    def deterministic(self) -> AbstractContextManager[object]:
        """Within the block, what is compiled and run uses no atomics."""

    def experiments(self, printed: Outputs) -> Iterator[tuple[str, Outputs, Outputs]]:
        """Each names a cause, and has two results that are equal if it is the cause."""
