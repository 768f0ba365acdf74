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
from edgewise._checks.grad.rule_calls import CallLog, Operand, RuleCall, structure_of
from edgewise._checks.grad.vectors import Leaf
from edgewise._core.guards import Unprofiled
from edgewise._core.location import Frame, Location, Site, line_of, live_frames, users_frames
from edgewise._core.undo.snapshot import is_plain_value


class Recorder:
    """`dependence` must observe the run, and `apply` stand in for ``Function.apply``."""

    def __init__(self, mode: Mode) -> None:
        self.mode, self.log = mode, CallLog()
        self.dependence = Dependence(StorageTags(), _carries_gradient)
        self._inputs: set[int] = set()
        self._rule_of = cache(partial(sources.rule_location, mode=mode))
        # By its node, each rule with those around it. A rule may run a backward pass of its own.
        self._rules_at: dict[Any, frozenset[Location]] = {}

    def start(self, leaves: Sequence[Leaf], tensors: Sequence[Tensor]) -> None:
        self._inputs = set(map(id, tensors))
        for leaf, tensor in zip(leaves, tensors, strict=True):
            self.dependence.add([tensor], {leaf})

    def apply(self, plain_apply: Callable[..., Any], function: type, *args: Any, **kw: Any) -> Any:
        rule = self._rule_of(function)
        with Unprofiled(), compat.unobserved():
            given = self.dependence.of(args)
            is_recorded = torch.is_grad_enabled() and not compat.is_tracing()
            call = self._call_of(rule, function, args) if rule and is_recorded else None
        returned = plain_apply(function, *args, **kw)
        results = _as_tuple(returned)
        with Unprofiled(), compat.unobserved():
            # A kernel of another language shows no ops.
            self.dependence.add(results, given)
            nodes = [x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn]
            if call and call.operands and nodes:
                self._follow(call, nodes[0], results)
        return returned

    def _call_of(self, rule: Location, function: type, args: Sequence[Any]) -> RuleCall:
        behind = {
            position: self.dependence.inputs_behind(arg)
            for position, arg in enumerate(args)
            if isinstance(arg, Tensor) and arg.requires_grad
        }
        positions = [position for position, leaves in behind.items() if leaves]
        names = _parameter_names(function, len(args))
        # A module or a closure may hold the very tensors that are passed beside it, as that of
        # an adjoint method does. Otherwise copies are safe from later writes, and have no hooks.
        is_linked = not compat.library_op_of(function) and not all(map(_holds_no_tensor, args))
        kept = list(args) if is_linked else list(map(_copied, args))
        arrays = [kept[position] for position in positions]
        # An input of fn itself is moved in every direction, whatever its structure.
        structures = {
            position: None
            if id(args[position]) in self._inputs
            else structure_of(array.detach(), torch)
            for position, array in zip(positions, arrays, strict=True)
        }
        constants = [None if position in structures else arg for position, arg in enumerate(kept)]
        frames = users_frames(Frame(frame.f_code, frame.f_lasti) for frame in live_frames())
        node = compat.current_node()
        return RuleCall(
            rule=rule,
            called_from=line_of(Site("", frames)),
            # A checkpoint makes each call again in the backward pass.
            kind=(function, node is None, *((x.shape, x.dtype) for x in arrays)),
            operands=[Operand(names[position], behind[position]) for position in positions],
            function=_Replay(function, constants, structures, arrays),
            arrays=arrays,
            within=self._rules_at.get(node, frozenset()),
        )

    def _follow(self, call: RuleCall, node: Any, results: Sequence[Any]) -> None:
        def note_used(gradients: Sequence[Tensor | None]) -> None:
            call.used.update(i for i, gradient in enumerate(gradients) if gradient is not None)

        self._rules_at[node] = call.within | {call.rule}
        self.log.add(call)
        if self.mode == "reverse":
            node.register_prehook(note_used)
        else:
            note_used([x if isinstance(x, Tensor) and x.requires_grad else None for x in results])


class _Replay:
    """The same call under the same autocast, with other tensors in some positions."""

    def __init__(
        self,
        function: type,
        constants: list[Any],
        structures: dict[int, Callable[[Tensor], Tensor] | None],
        arrays: list[Tensor],
    ) -> None:
        self.function, self.constants, self.structures = function, constants, structures
        devices = {array.device.type for array in arrays}
        self.autocast = {
            device: torch.get_autocast_dtype(device)
            for device in filter(torch.amp.is_autocast_available, devices)
            if torch.is_autocast_enabled(device)
        }

    def __call__(self, *tensors: Tensor) -> Sequence[Any]:
        args = list(self.constants)
        for (position, structure), tensor in zip(self.structures.items(), tensors, strict=True):
            args[position] = structure(tensor) if structure else tensor
        with ExitStack() as exits:
            for device, dtype in self.autocast.items():
                exits.enter_context(torch.autocast(device, dtype))
            return _as_tuple(compat.apply_function(self.function, *args))


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _carries_gradient(item: Any) -> bool:
    return isinstance(item, Tensor) and is_plain(item)


def _holds_no_tensor(arg: Any) -> bool:
    if isinstance(arg, list | tuple):
        return all(_holds_no_tensor(x) and not isinstance(x, Tensor) for x in arg)
    return isinstance(arg, Tensor | torch.dtype | torch.device) or is_plain_value(arg)


def _copied(arg: Any) -> Any:
    """With its strides, since a kernel may be wrong for some layouts only."""
    if not isinstance(arg, Tensor):
        return arg
    source = arg.detach()
    if source.layout == torch.strided and is_plain(source) and not compat.overlaps_itself(source):
        copy = source.new_empty_strided(source.shape, source.stride()).copy_(source)
    else:
        copy = source.clone()
    return copy.requires_grad_(arg.requires_grad)


def _parameter_names(function: Any, count: int) -> list[str]:
    if op := compat.library_op_of(function):
        names = list(compat.schema(op).parameters)
        # The tensors of a list come as arguments of their own.
        names = [] if compat.takes_tensor_lists(function) else names
    else:
        parameters = list(inspect.signature(function.forward).parameters.values())
        if function.setup_context is torch.autograd.Function.setup_context:
            is_named = parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
            parameters = parameters[1:] if is_named else []
        names = []
        for parameter in parameters:
            if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
                names += [f"{parameter.name}[{i}]" for i in range(count - len(names))]
            else:
                names.append(parameter.name)
    return [*names, *(f"input {position}" for position in range(len(names), count))]
