"""Records each call of a custom ``autograd.Function``, as those of ``torch.library`` are too."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import compat
from edgewise._backends.torch.arrays import is_plain
from edgewise._backends.torch.tags import StorageTags
from edgewise._checks.grad.dependence import Dependence
from edgewise._checks.grad.in_torch import sources
from edgewise._checks.grad.interfaces import Mode
from edgewise._checks.grad.rule_calls import (
    CallLog,
    Operand,
    Preparation,
    RuleCall,
    structure_of,
    unchanged,
)
from edgewise._checks.grad.vectors import Leaf
from edgewise._core.guards import Unprofiled
from edgewise._core.location import Location, Site, current_stack, users_frames
from edgewise._core.places import reached_from


class Recorder:
    """`dependence` must observe the run, and `forward` stand in for each ``Function.forward``."""

    def __init__(self, mode: Mode) -> None:
        self.mode, self.log = mode, CallLog()
        self.dependence = Dependence(StorageTags(), _carries_gradient)
        self._inputs: set[int] = set()
        self._rule_of = cache(partial(sources.rule_location, mode=mode))
        # By its node, each rule with those around it. A rule may run a backward pass of its own.
        self._rules_at: dict[Any, frozenset[Location]] = {}
        # Those whose forward is running. It may build the graph that its backward goes through.
        self._in_forward: frozenset[Location] = frozenset()

    def start(self, leaves: Sequence[Leaf], tensors: Sequence[Tensor]) -> None:
        self._inputs = set(map(id, tensors))
        for leaf, tensor in zip(leaves, tensors, strict=True):
            self.dependence.add([tensor], {leaf})

    def forward(
        self, node: Any, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        function: Any = compat.custom_function_of(node)
        # Under no_grad, a node is joined to no graph.
        is_differentiated = node.next_functions and not compat.is_tracing()
        rule = self._rule_of(function) if is_differentiated else None
        with Unprofiled(), compat.unobserved():
            given = self.dependence.of(args)
            varied = {
                position: leaves
                for position, arg in enumerate(args if rule else ())
                if isinstance(arg, Tensor) and arg.requires_grad
                if (leaves := self.dependence.inputs_behind(arg))
            }
            # Before the call, which may overwrite its operands.
            held = _tensors_held_by(args) if varied else {}
            kept = _kept(args, held) if varied else []
        around = self._in_forward
        self._in_forward = around | {rule} if rule else around
        try:
            returned = forward(*args, **kwargs)
        finally:
            self._in_forward = around
        results = _as_tuple(returned)
        with Unprofiled(), compat.unobserved():
            # A kernel of another language shows no ops.
            self.dependence.add(results, given)
            if not (rule and varied):
                return returned
            if _tensors_held_by(args).keys() - held.keys():
                # It has filled a cache, and a replay on other operands might read that.
                return returned
            names, outer = _parameter_names(function, args), compat.current_node()
            frames = users_frames(current_stack())
            call = RuleCall(
                rule=rule,
                site=Site("", frames),
                # A checkpoint makes each call again in the backward pass.
                kind=(function, outer is None, *((args[i].shape, args[i].dtype) for i in varied)),
                function=partial(_replay, compat.apply_of(function), _autocasts(args), kwargs),
                args=kept,
                operands={
                    i: Operand(names[i], leaves, self._preparation(args[i], kept[i]))
                    for i, leaves in varied.items()
                },
                within=around | self._rules_at.get(outer, frozenset()),
            )
            self._follow(call, node, args, results)
        return returned

    def _preparation(self, arg: Tensor, kept: Tensor) -> Preparation:
        if kept is arg:
            return unchanged
        structure = unchanged if id(arg) in self._inputs else structure_of(kept.detach(), torch)
        # Autograd lets no rule work in place on a leaf.
        return _copy_of if structure is unchanged else structure

    def _follow(
        self, call: RuleCall, node: Any, args: Sequence[Any], results: Sequence[Any]
    ) -> None:
        """Learns which results get a gradient, and whether that is differentiated again."""

        def note_backward(gradients: Sequence[Tensor | None]) -> None:
            call.used.update(i for i, gradient in enumerate(gradients) if gradient is not None)
            call.may_need_second_order |= torch.is_grad_enabled()

        self._rules_at[node] = call.within | {call.rule}
        self.log.add(call)
        tensors = {i: x for i, x in enumerate(results) if isinstance(x, Tensor)}
        returns_a_view_that_it_got = len(tensors) == 1 and any(
            x is arg and compat.base_of(x) is not x for x in tensors.values() for arg in args
        )
        # No hook is called for a rule that works in place on a view, nor for any in forward mode.
        if self.mode == "forward" or returns_a_view_that_it_got:
            call.used.update(tensors)
        else:
            call.may_need_second_order = False
            node.register_prehook(note_backward)


def _replay(
    apply: Callable[..., Any], autocasts: dict[str, torch.dtype], kwargs: dict[str, Any], *args: Any
) -> Sequence[Any]:
    with ExitStack() as exits:
        for device, dtype in autocasts.items():
            exits.enter_context(torch.autocast(device, dtype))
        return _as_tuple(apply(*args, **kwargs))


def _autocasts(args: Sequence[Any]) -> dict[str, torch.dtype]:
    devices = {arg.device.type for arg in args if isinstance(arg, Tensor)}
    return {
        device: torch.get_autocast_dtype(device)
        for device in filter(torch.amp.is_autocast_available, devices)
        if torch.is_autocast_enabled(device)
    }


def _tensors_held_by(args: Sequence[Any]) -> dict[int, Tensor]:
    """By id, those within the arguments that are no tensors themselves."""
    others = tuple(arg for arg in args if not isinstance(arg, Tensor))
    return {id(item): item for item in reached_from(others) if isinstance(item, Tensor)}


def _kept(args: Sequence[Any], held: dict[int, Tensor]) -> list[Any]:
    """Copies are safe from later writes, and have no hooks.

    But a module or a closure may hold the very tensors that are passed beside it, as that of an
    adjoint method does, and the rule needs those to stay the same.
    """
    return [
        _copy_of(arg.detach()).requires_grad_(arg.requires_grad)
        if isinstance(arg, Tensor) and id(arg) not in held
        else arg
        for arg in args
    ]


def _copy_of(tensor: Tensor) -> Tensor:
    """With its strides, since a kernel may be wrong for some layouts only."""
    if not is_plain(tensor) or compat.overlaps_itself(tensor):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _carries_gradient(item: Any) -> bool:
    return isinstance(item, Tensor) and is_plain(item)


def _parameter_names(function: Any, args: Sequence[Any]) -> list[str]:
    op = compat.library_op_of(function)
    names = _names_in_schema(op, args) if op else _names_in_signature(function, len(args))
    return [*names, *(f"input {position}" for position in range(len(names), len(args)))]


def _names_in_schema(op: Any, args: Sequence[Any]) -> list[str]:
    names: list[str] = []
    for name, value in zip(
        compat.schema(op).parameters, compat.op_arguments(args)[0], strict=False
    ):
        if isinstance(value, list) and all(isinstance(item, Tensor) for item in value):
            names += [f"{name}[{i}]" for i in range(len(value))]
        else:
            names.append(name)
    return names


def _names_in_signature(function: Any, count: int) -> list[str]:
    parameters = list(inspect.signature(function.forward).parameters.values())
    if function.setup_context is torch.autograd.Function.setup_context:
        is_named = parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
        parameters = parameters[1:] if is_named else []
    names: list[str] = []
    for parameter in parameters:
        if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}[{i}]" for i in range(count - len(names))]
        else:
            names.append(parameter.name)
    return names
