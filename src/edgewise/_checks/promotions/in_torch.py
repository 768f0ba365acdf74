"""Tells which of a PyTorch program's conversions nobody asked for.

It looks at each call as the user made it, so autocast and what an operation does inside never show.
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import compat
from edgewise._backends.torch.arrays import dtype_name, host, tensors_in
from edgewise._backends.torch.journal import TorchJournal
from edgewise._backends.torch.stream import CallObserver
from edgewise._checks.promotions.conversion import Conversion, Operand, Reason, observe
from edgewise._core.location import Location, Site
from edgewise._core.report import Unchecked, count

_CASTS = {"to", "type_as", "copy", "set", "view_as", "expand_as", "reshape_as", "backward", "grad"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Besides the elementwise operations, these take integers as data and not as indices.
_ALSO_ARITHMETIC = {
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack"),
    *("floor_divide", "max", "min", "outer", "setitem", "where"),
}
_NOTES_SHOWN = 5
_ALIASES = {"truediv": "div", "true_divide": "div", "floordiv": "floor_divide", "mod": "remainder"}


def conversions(journal: TorchJournal) -> tuple[list[Conversion], list[Unchecked]]:
    watch = _Conversions(journal)
    unchecked = observe(journal, watch)
    reason = "TorchScript runs outside of Python: pass the original module"
    scripted = list(filter(compat.is_scripted, journal.named()))
    unchecked += [Unchecked(str(journal.place_of(item) or "fn"), reason) for item in scripted[:1]]
    notes = list(watch.widened_again.values())
    for note in notes[:_NOTES_SHOWN]:
        journal.note(note)
    if rest := notes[_NOTES_SHOWN:]:
        journal.note(f"Results of autocast are widened again on {count(len(rest), 'more line')}.")
    return watch.found, unchecked


class _Conversions(CallObserver):
    def __init__(self, journal: TorchJournal) -> None:
        super().__init__()
        self.journal = journal
        self.found: list[Conversion] = []
        self.widened_again: dict[Location, str] = {}
        self._has_met_autocast = False

    def _here(self, name: str) -> Site:
        return self.journal.stream.sites.here(name)

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # This comes first, since the call may overwrite its operands.
        keeps_numbers = _keeps_numbers(func, args, kwargs)
        result = func(*args, **kwargs)
        if keeps_numbers:
            return result
        if getattr(func, "__name__", "").startswith("_foreach_") and args:
            for i, each in enumerate(result or args[0]):
                own = tuple(arg[i] if isinstance(arg, list | tuple) else arg for arg in args)
                self.found += self._conversion(func, own, kwargs, each)
        elif isinstance(result, Tensor) or func is Tensor.__setitem__:
            self.found += self._conversion(func, args, kwargs, result)
        return result

    def _conversion(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> Iterator[Conversion]:
        name, is_in_place, is_reflected, is_arithmetic = _traits(getattr(func, "__name__", ""))
        if name == "array_wrap":
            yield from self._through_numpy(args[0], result)
            return
        values = (args[0], args[2]) if name == "setitem" else (*args, *kwargs.values())
        tensors = [tensor for tensor in tensors_in(values) if tensor.dtype != torch.bool]
        if not tensors or name in _CASTS or any(isinstance(v, torch.dtype) for v in values):
            return
        if not is_arithmetic:
            tensors = [tensor for tensor in tensors if _is_inexact(tensor.dtype)]
        target = kwargs.get("out", values[0] if is_in_place else None)
        after = args[0].dtype if result is None else result.dtype
        if name in _COMPARISONS:
            after = torch.result_type(*tensors) if len(tensors) == 2 else None
        if after in (None, torch.bool) or all(tensor.dtype == after for tensor in tensors):
            return

        def operand(tensor: Tensor) -> Operand:
            places = [i for i, value in enumerate(args[:2]) if value is tensor]
            position = places[0] ^ is_reflected if places and name != "setitem" else None
            return Operand(dtype_name(tensor.dtype), tuple(tensor.shape), position)

        if not self._has_met_autocast and any(_is_autocasts(t, after) for t in tensors):
            self._has_met_autocast = True
            self.journal.note(
                "Conversions between float32 and the dtype of autocast are left out. The first is "
                f"at {self._here(name).lines[0]}"
            )
        if is_arithmetic and after == torch.float32:
            self._note_widening(name, tensors)
        is_computed = is_arithmetic or is_in_place or name in _COMPARISONS
        for tensor in tensors if is_computed and kwargs.get("out") is None else ():
            vectors = [other for other in tensors if other.ndim and other.dtype == after]
            if vectors and (lost := _lost_value(tensor, after)):
                facts = operand(tensor), dtype_name(after), operand(vectors[0]), lost
                yield Conversion(self._here(name), "number", *facts)
                return
        numbers = [i for i, value in enumerate(values) if isinstance(value, float)]
        for tensor in tensors:
            others = [other for other in tensors if other.dtype != tensor.dtype]
            if reason := _reason(tensor, others, after, is_arithmetic, target is not None):
                other = min(others, key=lambda other: other.dtype != after, default=None)
                cause = None if other is None else operand(other)
                if reason == "integer" and numbers and name != "div":
                    reason, cause = "mixed", Operand("Python float", (), numbers[0] ^ is_reflected)
                site = self._here(name)
                yield Conversion(site, reason, operand(tensor), dtype_name(after), cause)
                return

    def _note_widening(self, name: str, tensors: list[Tensor]) -> None:
        """It is how autocast is meant to work, and also how its savings are lost."""
        narrow = [tensor for tensor in tensors if _is_autocasts(tensor, torch.float32)]
        wide = [tensor for tensor in tensors if tensor.dtype == torch.float32]
        if narrow and wide:
            line = self._here(name).lines[0]
            self.widened_again.setdefault(
                line,
                f"Under autocast, `{name}` widens a {dtype_name(narrow[0].dtype)} result again, "
                f"because of a float32 operand of shape {tuple(wide[0].shape)}. If that is not "
                f"meant, cast the operand to the result's dtype. It is at {line}",
            )

    def _through_numpy(self, tensor: Tensor, result: Tensor) -> Iterator[Conversion]:
        """``tensor + ndarray`` is computed by NumPy, which hands the result back here."""
        before, after = dtype_name(tensor.dtype), dtype_name(result.dtype)
        if "bool" not in (before, after) and before != after:
            converted = Operand(before, tuple(tensor.shape))
            yield Conversion(self._here("numpy"), "numpy", converted, after)


@cache
def _traits(function_name: str) -> tuple[str, bool, bool, bool]:
    """Its plain name, and whether it is in place, has its operands swapped, and is arithmetic."""
    name = function_name.strip("_").removeprefix("foreach_")
    is_operator = function_name.startswith("__")
    operators = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
    prefix = name[0] if is_operator and name[1:] in operators else ""
    name = _ALIASES.get(name[len(prefix) :], name[len(prefix) :])
    is_in_place = (
        prefix == "i" or name == "setitem" or (function_name.endswith("_") and not is_operator)
    )
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    is_pointwise = any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)
    return name, is_in_place, prefix == "r", is_pointwise or name in _ALSO_ARITHMETIC


def _reason(
    tensor: Tensor, others: list[Tensor], after: torch.dtype, is_arithmetic: bool, is_stored: bool
) -> Reason | None:
    """Why `tensor` was converted unasked, if it was. `others` are the operands of other dtypes."""
    if tensor.dtype == after or _is_autocasts(tensor, after):
        return None
    is_from_integer = not _is_inexact(tensor.dtype) and _is_inexact(after)
    if not others:
        return "integer" if is_from_integer else None
    if is_stored and _is_inexact(tensor.dtype) and not _is_inexact(after):
        return "store"
    if is_from_integer or after.to_real().itemsize > tensor.dtype.to_real().itemsize:
        widest = reduce(torch.promote_types, (other.dtype for other in others), tensor.dtype)
        return "mixed" if is_arithmetic or widest == after else None
    # A tensor with no dimensions stands for a number, which takes the other's dtype.
    return "store" if is_stored and tensor.ndim else None


def _lost_value(tensor: Tensor, dtype: torch.dtype) -> tuple[complex, complex] | None:
    """For a tensor with no dimensions, its value and that in `dtype`, if those are far apart."""
    if tensor.ndim or tensor.dtype.itemsize < dtype.itemsize or tensor.dtype == dtype:
        return None
    if _is_inexact(tensor.dtype) != _is_inexact(dtype) or compat.stored_values(tensor) is None:
        return None
    old, new = host(tensor).item(), host(tensor.detach().to(dtype)).item()
    rounding = torch.finfo(dtype).eps * abs(old) if _is_inexact(dtype) else 0
    return (old, new) if abs(new - old) > rounding else None


def _keeps_numbers(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a product is right, though it has a number that its dtype cannot hold.

    Some kernels take the number as it is. That depends on the device and on the order of the
    operands, so the call is tried on copies.
    """
    if _traits(getattr(func, "__name__", ""))[0] not in ("mul", "div") or len(args) != 2:
        return False
    tensors = sorted(tensors_in(args), key=lambda tensor: tensor.ndim)
    if len(tensors) < 2 or not tensors[-1].ndim or not tensors[-1].is_floating_point():
        return False
    if kwargs or not _lost_value(tensors[0], tensors[-1].dtype):
        return False

    def results(copy: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        copies = [copy(x) if isinstance(x, Tensor) else list(map(copy, x)) for x in args]
        result = func(*copies)
        return tensors_in(copies[0] if result is None else result)

    wide, eps = tensors[0].dtype, torch.finfo(tensors[-1].dtype).eps
    with torch.no_grad():
        pairs = zip(results(torch.clone), results(lambda x: x.to(wide, copy=True)), strict=True)
        return all(torch.allclose(own.to(exact), exact, eps, 0, True) for own, exact in pairs)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_autocasts(tensor: Tensor, after: torch.dtype) -> bool:
    """Autocast narrows some results, and counts on promotion to widen them again."""
    device = tensor.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return is_on and {tensor.dtype, after} == {torch.get_autocast_dtype(device), torch.float32}
