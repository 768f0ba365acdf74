"""Evaluates and differentiates a PyTorch call at any point, natively or in a shadow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from edgewise._backends.torch import sources
from edgewise._backends.torch.arguments import FlatCall, is_plain
from edgewise._backends.torch.arrays import dtype_name
from edgewise._backends.torch.modes import uncompiled
from edgewise._backends.torch.shadow import Widen, wider_dtypes
from edgewise._backends.torch.vectors import cotangent_for, tensor_like, to_vector
from edgewise._backends.torch.world import World
from edgewise._core.backend import (
    FLOAT32,
    FLOAT64,
    Leaf,
    Mode,
    Precision,
    Program,
    Subject,
    Unchecked,
    Vector,
    lay_out,
    narrowest,
)
from edgewise._core.call import Call, place_name
from edgewise._core.location import Location

# With no argument, it reads what its input tensors hold at the moment.
FlatFunction = Callable[..., list[Tensor]]


@contextmanager
def subject(call: Call, mode: Mode) -> Iterator[Subject]:
    with ExitStack() as exits, torch.inference_mode(False), torch.enable_grad():
        world = World(call)
        exits.callback(world.close)
        flat = FlatCall(call, world, exits)
        # A result without a graph says openly that it has no gradient, as a metric does.
        kept = [i for i, (_, result) in enumerate(flat.first) if result.requires_grad]
        kept = kept or list(range(len(flat.first)))
        flat.notes += [
            f"Result {path} does not require a gradient, and was left out."
            for i, (path, _) in enumerate(flat.first)
            if i not in kept
        ]

        def function(replacements: Sequence[Tensor] = ()) -> list[Tensor]:
            results = flat(replacements)
            return [results[i] for i in kept]

        tensors = [tensor for _, _, tensor in flat.inputs]
        checked = _Subject(
            world,
            flat,
            mode,
            function,
            tensors,
            lay_out((n, path, t.shape, dtype_name(t.dtype)) for n, path, t in flat.inputs),
            lay_out(
                (None, p, t.shape, dtype_name(t.dtype)) for p, t in (flat.first[i] for i in kept)
            ),
        )
        runs = (flat.first, flat.second)
        first, second = (to_vector([run[i][1] for i in kept if i < len(run)]) for run in runs)
        checked.results = first, second
        checked.unchecked, checked.notes = flat.unchecked, flat.notes
        flat.first = flat.second = []
        yield checked


class _Subject:
    results: tuple[Vector, Vector]

    def __init__(
        self,
        world: World,
        flat: FlatCall,
        mode: Mode,
        function: FlatFunction,
        tensors: list[Tensor],
        inputs: list[Leaf],
        outputs: list[Leaf],
        is_nested_forward: bool = False,
    ) -> None:
        self.world, self.flat, self.mode, self.function = world, flat, mode, function
        self.tensors, self.inputs, self.outputs = tensors, inputs, outputs
        self.is_nested_forward = is_nested_forward
        self.x = to_vector(tensors)
        self.is_on_cpu = all(tensor.is_cpu for tensor in tensors)
        self.unchecked: list[Unchecked] = []
        self.notes: list[str] = []
        self.native = _Program(self, narrowest([*world.dtypes, *(i.dtype for i in inputs)]))

    def shadows(self) -> Iterator[Program]:
        for precision in (FLOAT64, FLOAT32):
            if precision.eps < self.native.precision.eps:
                yield _Program(self, precision, widens=True)

    def derivative(self, seed: Vector) -> Subject:
        count, is_reverse = len(self.tensors), self.mode == "reverse"
        seeded = self.outputs if is_reverse else self.inputs
        with self.native.running(self.x):
            like = self.function() if is_reverse else self.tensors
            seeds = [
                tensor_like(t, leaf, seed).requires_grad_()
                for t, leaf in zip(like, seeded, strict=True)
            ]

        def gradient() -> list[Tensor]:
            return _gradients(self.function(), self.tensors, seeds, create_graph=True)

        def tangent(replacements: Sequence[Tensor] = ()) -> list[Tensor]:
            tensors = replacements or [t.detach() for t in (*self.tensors, *seeds)]
            return _nestable_jvp(self.function, tensors[:count], tensors[count:])

        inputs = lay_out((i.argnum, i.path, i.shape, i.dtype) for i in (*self.inputs, *seeded))
        result = _Subject(
            *(self.world, self.flat, self.mode, gradient if is_reverse else tangent),
            *([*self.tensors, *seeds], inputs, self.inputs if is_reverse else self.outputs),
            is_nested_forward=not is_reverse,
        )
        result.results = (result.native.value(result.x),) * 2
        if not is_reverse:
            if self._functions():
                result.notes = [
                    "PyTorch does not differentiate a custom `jvp` in forward mode. If that "
                    "matters here, make one of the two passes a reverse one."
                ]
            reason = "torch.func nests forward mode only for arguments and modules: pass it in"
            result.unchecked = [
                Unchecked(place_name(leaf.argnum, leaf.path), reason)
                for leaf, tensor in zip(self.inputs, self.tensors, strict=True)
                if id(tensor) not in self.flat.replaceable()
            ]
        return result

    @property
    def iterates(self) -> bool:
        # A Python loop shows only in that it reads a test's outcome again and again.
        return self.world.tests_read >= 4

    def differentiated_value(self) -> Vector:
        # Every run here records a graph.
        return self.results[0]

    def custom_rules(self) -> list[Location]:
        method = "backward" if self.mode == "reverse" else "jvp"
        return list(filter(None, (sources.rule_location(f, method) for f in self._functions())))

    def _functions(self) -> list[type]:
        with uncompiled(), self.native.running(self.x):
            return sources.custom_functions(self.flat())

    def cuts(self) -> dict[Location, Callable[[], Program]]:
        with uncompiled(), self.native.running(self.x), sources.Detaches() as detaches:
            self.function()
        return {
            line: partial(replace, self.native, context=partial(sources.Detaches, line))
            for line in detaches.found
        }


@dataclass(frozen=True)
class _Program:
    subject: _Subject
    precision: Precision
    widens: bool = False
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def value(self, x: Vector) -> Vector:
        with self.running(x, copy=False):
            results = self._kept(self.subject.function())
        return to_vector(results, copy=False)

    def vjp(self, x: Vector, cotangent: Vector, strided: bool) -> Vector:
        subject = self.subject
        with self.running(x):
            results = subject.function()
            pairs = zip(results, subject.outputs, strict=True)
            seeds = [cotangent_for(result, leaf, cotangent, strided) for result, leaf in pairs]
            try:
                gradients = self._kept(_gradients(results, subject.tensors, seeds))
            except RuntimeError as error:
                if strided:
                    error.add_note(
                        "check_grad passed a cotangent that is not row-major, as autograd may. "
                        "Call .contiguous() on it in backward."
                    )
                raise
        return to_vector(gradients, copy=False)

    def jvp(self, x: Vector, tangent: Vector) -> Vector:
        subject = self.subject
        with self.running(x):
            pairs = zip(subject.tensors, subject.inputs, strict=True)
            seeds = [tensor_like(tensor, leaf, tangent) for tensor, leaf in pairs]
            if subject.is_nested_forward:
                primals = [tensor.detach() for tensor in subject.tensors]
                tangents = _nestable_jvp(subject.function, primals, seeds)
            else:
                tangents = _jvp(subject.function, subject.tensors, seeds)
        return to_vector(tangents)

    @contextmanager
    def running(self, x: Vector, copy: bool = True) -> Iterator[None]:
        subject, world = self.subject, self.subject.world
        wider = wider_dtypes(self.precision) if self.widens else {}
        data = [
            (t, tensor_like(t, leaf, x, wider.get(t.dtype), copy or world.is_written(t)))
            for t, leaf in zip(subject.tensors, subject.inputs, strict=True)
        ]
        with ExitStack() as stack:
            if self.widens:
                data += [(t, w.clone() if world.is_written(t) else w) for t, w in self._constants]
            stack.enter_context(world.holding(data))
            if self.widens:
                is_narrow = all(narrowest([i.dtype]) is not FLOAT64 for i in subject.inputs)
                stack.enter_context(uncompiled())
                stack.enter_context(Widen(self.precision, world.draws, is_narrow))
            stack.enter_context(self.context())
            yield

    @cached_property
    def _constants(self) -> list[tuple[Tensor, Tensor]]:
        """Wide copies of the other tensors, since some ops check dtypes before any mode runs."""
        wider, varied = wider_dtypes(self.precision), set(map(id, self.subject.tensors))
        return [
            (tensor, tensor.detach().to(wider[tensor.dtype]))
            for key, tensor in self.subject.world.tensors.items()
            if key not in varied and tensor.dtype in wider and is_plain(tensor)
        ]

    def _kept(self, results: list[Tensor]) -> list[Tensor]:
        """The results as they are now: one may be an input, or lie in memory that is reset."""
        return [r.clone() if self.subject.world.is_written(r) else r.data for r in results]


def _gradients(
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    create_graph: bool = False,
) -> list[Tensor]:
    live = [(r, seed) for r, seed in zip(results, seeds, strict=True) if r.requires_grad]
    if not live:
        return [torch.zeros_like(tensor) for tensor in inputs]
    outputs, cotangents = zip(*live, strict=True)
    # retain_graph, since part of the graph may be the caller's.
    gradients = torch.autograd.grad(
        outputs, inputs, cotangents, True, create_graph, materialize_grads=True
    )
    return [gradient.to_dense() for gradient in gradients]


def _jvp(function: FlatFunction, inputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor]:
    with forward_ad.dual_level():
        with torch.no_grad():
            for tensor, seed in zip(inputs, seeds, strict=True):
                # In place, since fn may have captured this very tensor.
                tensor.copy_(forward_ad.make_dual(tensor.detach().clone(), seed))
        duals = [forward_ad.unpack_dual(result) for result in function()]
        return [torch.zeros_like(value) if rate is None else rate for value, rate in duals]


def _nestable_jvp(
    function: FlatFunction, inputs: Sequence[Tensor], seeds: Sequence[Tensor]
) -> list[Tensor]:
    return list(torch.func.jvp(function, (list(inputs),), (list(seeds),))[1])
