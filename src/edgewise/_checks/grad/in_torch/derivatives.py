"""Evaluates and differentiates a PyTorch call at any point, natively or in a shadow.

A native run gives each weight other memory of the same dtype, which compiled code and kernels see
too. A shadow leaves the weights as they are, and fn gets upcast stand-ins. Giving a weight another
dtype would drop its gradient accumulator, and with that DDP's hooks and the caller's graphs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from edgewise._backends.torch import attention, compat, ranks
from edgewise._backends.torch.arrays import dtype_of, wider_dtypes
from edgewise._backends.torch.journal import TorchJournal
from edgewise._backends.torch.ops import Op
from edgewise._checks.grad.in_torch import padding, sources
from edgewise._checks.grad.in_torch.flat_call import FlatCall
from edgewise._checks.grad.in_torch.rule_calls import Recorder
from edgewise._checks.grad.in_torch.shadow import (
    Dtypes,
    MaskedRows,
    Upcast,
    masks_at,
    rounding_to,
    summing_in_float32,
    without_tf32,
)
from edgewise._checks.grad.in_torch.vectors import (
    TensorSpace,
    cotangent_for,
    flattened,
    tensor_like,
    to_vector,
)
from edgewise._checks.grad.interfaces import Mode, Program, Subject
from edgewise._checks.grad.rule_calls import RuleCall
from edgewise._checks.grad.vectors import Flat, Leaf, Values, Vector, lay_out
from edgewise._core.call import Call
from edgewise._core.dtypes import FLOAT32, FLOAT64, Precision, narrowest
from edgewise._core.location import Location
from edgewise._core.places import place_name
from edgewise._core.report import Unchecked
from edgewise._core.undo.journal import Journal

# By how much a loss scale is lowered after an overflow. A scaler halves it, which takes many runs.
_BACKOFF = 16

# From the inputs to the results. Upcast constants, if there are any, come second.
FlatFunction = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


@contextmanager
def subject(call: Call, mode: Mode) -> Iterator[Subject]:
    with ExitStack() as exits, torch.inference_mode(False), torch.enable_grad():
        journal = TorchJournal(call)
        if sharded := ranks.sharded_among(journal.named()):
            exits.enter_context(journal.undoing())
            journal.execute(partial(ranks.gather, sharded))
            exits.enter_context(journal.interrupts.allowed())
            journal = TorchJournal(call)
        exits.enter_context(journal.alone())
        flat = FlatCall(journal)
        if journal.ranks.has_skipped_ddp or sharded:
            journal.note(
                "The check covers the gradient of this rank's batch, before it is averaged across "
                "ranks."
            )
        if flat.census.random_dtypes and journal.is_compiled:
            journal.note(
                "Compiled code generates different random numbers, so fn was checked uncompiled."
            )
        if mode == "forward":
            # A tangent does go through such a row.
            flat.census.padding_rows.clear()
        elif flat.census.padding_rows:
            journal.note(padding.NOTE)
        for saved in journal.tensors.values():
            if saved.node:
                # A history is not part of fn, even where fn gets no stand-in for its tensor.
                exits.callback(saved.node.register_prehook(lambda gs: (None,) * len(gs)).remove)
        checked = _Subject(
            flat,
            mode,
            lambda inputs, constants: flat([*inputs, *constants]),
            [tensor for _, _, tensor in flat.inputs],
            lay_out((argnum, path, t.shape, dtype_of(t)) for argnum, path, t in flat.inputs),
            lay_out((None, path, t.shape, dtype_of(t)) for path, t in flat.outputs),
        )
        checked.results, checked.unchecked = (flat.values[0], flat.values[1]), flat.unchecked
        flat.outputs = []
        yield checked


class _Subject:
    results: tuple[Vector, Vector]

    def __init__(
        self,
        flat: FlatCall,
        mode: Mode,
        function: FlatFunction,
        tensors: list[Tensor],
        inputs: list[Leaf],
        outputs: list[Leaf],
        is_nested_forward: bool = False,
    ) -> None:
        self.flat, self.mode, self.function = flat, mode, function
        self.journal: Journal = flat.journal
        self.tensors, self.inputs, self.outputs = tensors, inputs, outputs
        self.is_nested_forward = is_nested_forward
        self.space = TensorSpace(inputs, tensors)
        # Of each op of the native derivative, once a shadow has needed them.
        self.dtypes = Dtypes()
        self.has_float64 = self.space.has_float64
        self.unchecked: list[Unchecked] = []
        self.notes: list[str] = []
        self.native = _Program(self, narrowest([*flat.census.dtypes, *(i.dtype for i in inputs)]))

    def shadows(self) -> Iterator[Program]:
        for precision in (FLOAT64, FLOAT32):
            is_available = self.has_float64 or precision is not FLOAT64
            if is_available and precision.eps < self.native.precision.eps:
                yield _Program(self, precision, upcasts=True)

    def with_masks_at(self, value: float) -> Program:
        return _Program(self, FLOAT64, upcasts=True, mask=value)

    def reads_masked_row(self, cotangent: Vector) -> bool:
        # Each fused kernel for the CPU gives zeros, as the shadow does.
        if self.mode == "forward" or all(tensor.is_cpu for tensor in self.tensors):
            return False
        rows = MaskedRows()
        replace(self.native, observer=rows).vjp(self.space.read, cotangent, strided=False)
        return rows.are_read

    def derivative(self, seed: Vector) -> Subject:
        self.flat.demand.require(order=2)
        count, is_reverse = len(self.tensors), self.mode == "reverse"
        seeded = self.outputs if is_reverse else self.inputs

        def like(inputs: list[Tensor], results: Callable[[], list[Tensor]]) -> list[Tensor]:
            return results() if is_reverse else inputs

        seeds = [
            tensor_like(model, torch.tensor(seed[leaf.span], device="cpu")).requires_grad_()
            for model, leaf in zip(
                self.native.run(self.space.read, like, list), seeded, strict=True
            )
        ]

        def gradient(tensors: Sequence[Tensor], constants: Sequence[Tensor]) -> list[Tensor]:
            results = self.function(tensors[:count], constants)
            return self.gradients(results, tensors[:count], tensors[count:], create_graph=True)

        def tangent(tensors: Sequence[Tensor], constants: Sequence[Tensor]) -> list[Tensor]:
            primals, tangents = tensors[:count], tensors[count:]
            return _nestable_jvp(lambda xs: self.function(xs, constants), primals, tangents)

        inputs = lay_out((i.argnum, i.path, i.shape, i.dtype) for i in (*self.inputs, *seeded))
        result = _Subject(
            self.flat,
            self.mode,
            gradient if is_reverse else tangent,
            [*self.tensors, *seeds],
            inputs,
            self.inputs if is_reverse else self.outputs,
            is_nested_forward=not is_reverse,
        )
        result.results = (result.native.value(result.space.read),) * 2
        if not is_reverse:
            if self.flat.functions:
                result.notes = [
                    "PyTorch does not differentiate a custom `jvp` in forward mode. If that "
                    "matters here, use reverse mode for one of the two derivatives."
                ]
            reason = (
                "torch.func can nest forward mode only for tensors that can be swapped out. Pass "
                "this tensor to fn as an argument"
            )
            result.unchecked = [
                Unchecked(place_name(leaf.argnum, leaf.path), reason)
                for leaf, tensor in zip(self.inputs, self.tensors, strict=True)
                if not self.journal.is_replaceable(tensor)
            ]
        return result

    @compat.own_backward()
    def gradients(
        self,
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        seeds: Sequence[Tensor],
        create_graph: bool = False,
    ) -> list[Tensor]:
        live = [(r, seed) for r, seed in zip(results, seeds, strict=True) if r.requires_grad]
        # Where a stand-in could not be put, the gradient goes to the original.
        pairs = zip(inputs, self.tensors, strict=False)
        groups = [list({id(x): x for x in pair if x.requires_grad}.values()) for pair in pairs]
        wanted = [tensor for group in groups for tensor in group]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if live and wanted:
            outputs, cotangents = zip(*live, strict=True)
            if self.flat.reenters and not create_graph:
                found = _by_accumulating(outputs, wanted, cotangents)
            else:
                found = torch.autograd.grad(
                    outputs, wanted, cotangents, None, create_graph, allow_unused=True
                )
        by_id = {id(x): g.to_dense() for x, g in zip(wanted, found, strict=True) if g is not None}
        parts = ([by_id[id(x)] for x in group if id(x) in by_id] for group in groups)
        return [
            sum(part[1:], part[0]) if part else torch.zeros_like(tensor)
            for part, tensor in zip(parts, inputs, strict=True)
        ]

    @property
    def may_use_tf32(self) -> bool:
        has_seen_it = self.journal.gpu.tf32 is not None and not self.native.avoids_tf32
        return has_seen_it or self._has_hidden_products

    @property
    def _has_hidden_products(self) -> bool:
        """Compiled code and custom kernels show no ops, and Triton uses TF32 by default."""
        has_hidden_ops = self.flat.census.has_kernels or self.flat.journal.is_exposed
        return has_hidden_ops and any(tensor.is_cuda for tensor in self.tensors)

    def without_tf32(self) -> Subject | None:
        if self._has_hidden_products:
            return None
        exact = copy(self)
        exact.native = replace(self.native, avoids_tf32=True)
        exact.results = (exact.native.value(self.space.read),) * 2
        return exact

    @property
    def iterates(self) -> bool:
        return self.flat.census.loops.has_converged

    def differentiated_value(self) -> Vector:
        # Every run here records a graph.
        return self.results[0]

    def custom_rules(self) -> list[Location]:
        functions = dict.fromkeys(self.flat.functions) | self.flat.journal.nested_functions
        return list(filter(None, (sources.rule_location(f, self.mode) for f in functions)))

    def rule_calls(self, order: int, in_own_dtype: bool) -> list[RuleCall]:
        if not self.custom_rules() and not self.flat.hides_functions:
            return []
        recorder = Recorder(self.mode)

        def record(inputs: list[Tensor], function: Callable[[], list[Tensor]]) -> list[Tensor]:
            recorder.start(self.inputs, inputs)
            with compat.intercepting_functions(recorder.forward):
                results = function()
                # A backward pass may call further rules, which the next pass differentiates.
                for passes_left in reversed(range(order if self.mode == "reverse" else 0)):
                    seeds = list(map(torch.ones_like, results))
                    results = self.gradients(results, inputs, seeds, create_graph=passes_left > 0)
            return []

        replace(self.native, observer=recorder.dependence).run(self.space.read, record)
        return recorder.log.calls

    def cuts(self) -> dict[Location, Callable[[], Program]]:
        detaches = sources.Detaches()
        replace(self.native, observer=detaches).value(self.space.read)
        return {
            line: partial(replace, self.native, observer=sources.Detaches(line))
            for line in detaches.found
        }


@dataclass(frozen=True)
class _Program:
    subject: _Subject
    precision: Precision
    upcasts: bool = False
    observer: Any = None
    rounds: bool = False
    avoids_tf32: bool = False
    mask: float | None = None

    def narrowest_in_rule(self) -> Precision:
        # A rounding run has filled these in.
        return narrowest(precision.name for precision in self.subject.dtypes.seen.values())

    def rounding(self) -> Program:
        return replace(self, rounds=True)

    def value(self, x: Values) -> Vector:
        return self.run(x, lambda _, results: results())  # type: ignore[no-any-return]

    def vjp(self, x: Values, cotangent: Vector, strided: bool) -> list[Flat]:
        # A step with a loss scaler has no underflow but at its scale, which it lowers on overflow.
        scale = self.subject.flat.loss_scale if self.rounds or not self.upcasts else 1.0
        while scale > 1:
            scaled = self._vjp(x, cotangent * scale, strided)
            if all(gradient.isfinite().all() for gradient in scaled):
                upcast = (g.to(torch.promote_types(g.dtype, torch.float32)) for g in scaled)
                return [gradient / scale for gradient in upcast]
            scale /= _BACKOFF
        return self._vjp(x, cotangent, strided)

    def _vjp(self, x: Values, cotangent: Vector, strided: bool) -> list[Flat]:
        def pull_back(inputs: list[Tensor], function: Callable[[], list[Tensor]]) -> list[Tensor]:
            results = function()
            pairs = zip(results, self.subject.outputs, strict=True)
            seeds = [cotangent_for(result, leaf, cotangent, strided) for result, leaf in pairs]
            self.subject.flat.journal.storages.made.update(map(compat.storage_id, seeds))
            try:
                return self.subject.gradients(results, inputs, seeds)
            except RuntimeError as error:
                if strided:
                    error.add_note(
                        "check_grad passed an incoming gradient that is not contiguous "
                        "(row-major), which autograd may do too. Call .contiguous() on it in "
                        "backward."
                    )
                raise

        return self.run(x, pull_back, self._gradients)  # type: ignore[no-any-return]

    def _gradients(self, found: list[Tensor]) -> list[Flat]:
        # A rule may return a buffer of its own, which a later run or the undoing changes.
        made = self.subject.flat.journal.storages.made
        own = (g if compat.storage_id(g) in made else g.clone() for g in found)
        return [self.subject.space.local(flattened(gradient)) for gradient in own]

    def jvp(self, x: Values, tangent: Values) -> Vector:
        def push(inputs: list[Tensor], function: Callable[..., list[Tensor]]) -> list[Tensor]:
            pairs = zip(inputs, self.subject.inputs, strict=True)
            seeds = [tensor_like(tensor, tangent(leaf)) for tensor, leaf in pairs]
            jvp = _nestable_jvp if self.subject.is_nested_forward else _jvp
            return jvp(function, inputs, seeds)

        return self.run(x, push)  # type: ignore[no-any-return]

    def run(
        self,
        x: Values,
        transform: Callable[[list[Tensor], Any], list[Tensor]],
        read: Callable[[list[Tensor]], Any] | None = None,
    ) -> Any:
        """One run at `x`. `transform` gets the inputs, and fn as a function of them."""
        subject, journal = self.subject, self.subject.flat.journal
        upcast_dtypes = wider_dtypes(self.precision) if self.upcasts else {}
        if self.rounds and not subject.dtypes.seen:
            replace(subject.native, observer=subject.dtypes).run(subject.space.read, transform)
        if journal.is_compiled and subject.flat.census.has_asserts and not self._is_observed:
            # Compiled kernels assert where no op is seen, so these inputs are tried op by op first.
            replace(self, observer=Op.run).run(x, transform, read=len)
        is_float64_shadow = self.upcasts and self.precision is FLOAT64
        with journal.undoing(), attention.unfused() if is_float64_shadow else nullcontext():
            inputs, observer = [], self.observer
            for tensor, leaf in zip(subject.tensors, subject.inputs, strict=True):
                data = tensor_like(tensor, x(leaf), upcast_dtypes.get(tensor.dtype))
                # It is this run's own, so a write to it needs no copy.
                journal.storages.made.add(compat.storage_id(data))
                if not self.upcasts:
                    tensor.data = data
                is_replaced = self.upcasts or not tensor.is_leaf
                inputs.append(compat.leaf_like(tensor, data) if is_replaced else tensor)
            constants = [compat.leaf_like(old, new) for old, new in self._constants]
            if self.upcasts:
                rounds_scalars = all(narrowest([i.dtype]) is not FLOAT64 for i in subject.inputs)
                stand_ins = dict(zip(map(id, subject.tensors), inputs, strict=True))
                random_dtypes = subject.flat.census.random_dtypes
                observer = upcast = Upcast(self.precision, random_dtypes, rounds_scalars, stand_ins)
            if self.rounds:
                observer = summing_in_float32(subject.dtypes, observer)
            if self.mask is not None:
                observer = masks_at(self.mask, observer)
            if self.rounds:
                observer = rounding_to(subject.dtypes, subject.native.precision, observer)

            def function(tensors: Sequence[Tensor] = inputs) -> list[Tensor]:
                return subject.function(tensors, constants)

            results = journal.execute(
                lambda: transform(inputs, function), self._observing(observer)
            )
            if self.upcasts and upcast.has_substituted and subject.mode == "forward":
                raise RuntimeError(
                    "fn stores a weight in a place where no tangent can be attached to it"
                )
            if read:
                return read(results)
            # A result may lie in memory that is about to be restored.
            is_lost = any(journal.storages.was_written(compat.storage_id(r)) for r in results)
            return to_vector(results, copy=is_lost)

    @property
    def _is_observed(self) -> bool:
        return bool(self.upcasts or self.observer or self.subject.flat.census.random_dtypes)

    def _observing(self, observer: Any) -> Any:
        flat = self.subject.flat
        observer = without_tf32 if self.avoids_tf32 else observer
        # With an observer, the function as it is no longer runs compiled.
        if flat.census.random_dtypes and flat.journal.is_compiled:
            observer = observer or Op.run
        is_observed = observer or not flat.journal.is_compiled
        if flat.census.padding_rows and is_observed and not self.observer:
            return partial(padding.held_at, flat.census.padding_rows, observer or Op.run)
        return observer

    @cached_property
    def _constants(self) -> list[tuple[Tensor, Tensor]]:
        """Upcast copies of the other tensors, since some ops check dtypes before any mode runs."""
        upcast_dtypes = wider_dtypes(self.precision)
        constants = self.subject.flat.constants if self.upcasts else []
        return [(t, t.detach().to(upcast_dtypes.get(t.dtype, t.dtype))) for t in constants]


def _by_accumulating(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor]
) -> list[Tensor | None]:
    """A reentrant checkpoint gives its weights a gradient under ``backward`` only."""
    leaves = [tensor for tensor in inputs if tensor.is_leaf]
    for leaf in leaves:
        leaf.grad = None
    torch.autograd.backward(outputs, seeds)
    return [tensor.grad if tensor.is_leaf else None for tensor in inputs]


def _jvp(function: Any, inputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor]:
    with forward_ad.dual_level():
        with torch.no_grad():
            for tensor, seed in zip(inputs, seeds, strict=True):
                # In place, since fn may hold this very tensor where it cannot be replaced.
                tensor.copy_(forward_ad.make_dual(tensor.detach().clone(), seed))
        duals = [forward_ad.unpack_dual(result) for result in function()]
        return [torch.zeros_like(value) if rate is None else rate for value, rate in duals]


def _nestable_jvp(function: Any, inputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor]:
    return list(torch.func.jvp(function, (list(inputs),), (list(seeds),))[1])
