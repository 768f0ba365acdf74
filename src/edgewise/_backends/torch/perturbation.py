"""Compiles a PyTorch call with any choice of its prints."""

import io
from collections.abc import Callable, Collection, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import prints
from edgewise._backends.torch.arguments import invoke, named_leaves, stand_ins
from edgewise._backends.torch.arrays import dtype_name, host
from edgewise._backends.torch.modes import uncompiled
from edgewise._backends.torch.world import protected, state_after
from edgewise._checks.perturbation.report import Statement
from edgewise._checks.perturbation.variants import Compiled, Output, Outputs, Variants
from edgewise._core.backend import Unchecked
from edgewise._core.call import Call, result_name
from edgewise._core.location import Location


def variants(call: Call) -> Variants:
    return _Variants(call)


class _Variants:
    def __init__(self, call: Call) -> None:
        self.call = call
        with uncompiled():
            lines, self.files = prints.find_prints(lambda: _outputs(call, call.fn))
        self.statements = [Statement(line.filename, line.lineno) for line in lines]
        reason = "it can be removed only where it is called as `print`, in source that can be read"
        self.unchecked = [
            Unchecked(f"the print at {line}", reason)
            for line in self.statements
            if not prints.can_edit(line)
        ]
        # Then it is run as it is, with the options and the boundaries that the user chose.
        self.is_compiled = any(_is_compiled(place.item) for place in call.reached)

    def compile(self, kept: Collection[int]) -> Compiled:
        return _Compiled(
            self, {s: "remove" for i, s in enumerate(self.statements) if i not in kept}
        )

    def run_afresh(self) -> Outputs:
        return self.compile(()).run()

    def run_eagerly(self) -> Outputs:
        with uncompiled():
            return _outputs(self.call, self.call.fn)

    def experiments(self, printed: Outputs) -> Iterator[tuple[str, Outputs, Outputs]]:
        yield "graph break", printed, _Compiled(self, dict.fromkeys(self.statements, "empty")).run()


class _Compiled:
    def __init__(self, variants: _Variants, edits: dict[Location, prints.Edit]) -> None:
        self.variants, self.edits = variants, edits
        self.modules: list[str] = []

    def run(self) -> Outputs:
        # Importing the compiler takes seconds, which the other diagnostics need not spend.
        from torch._inductor.graph import GraphLowering

        call = self.variants.call
        fn = call.fn if self.variants.is_compiled else torch.compile(_new_caller(call.fn))
        self.modules.clear()
        before, GraphLowering.save_output_code = GraphLowering.save_output_code, self.modules.append
        # Past the limit, a function would silently run uncompiled.
        limits = {"recompile_limit": 2**20, "accumulated_recompile_limit": 2**20}
        try:
            with prints.edited(self.variants.files, self.edits), torch._dynamo.config.patch(limits):
                return _outputs(call, fn)
        finally:
            GraphLowering.save_output_code = before

    def code(self) -> str:
        return "\n\n".join(self.modules)


def _new_caller(fn: Callable[..., Any]) -> Callable[..., Any]:
    """With code of its own, so that what is compiled for it is cached nowhere else."""

    def caller(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return FunctionType(caller.__code__.replace(), caller.__globals__, closure=caller.__closure__)


def _is_compiled(item: Any) -> bool:
    attributes = getattr(item, "__dict__", {})
    return "_torchdynamo_orig_callable" in attributes or bool(attributes.get("_compiled_call_impl"))


def _outputs(call: Call, fn: Callable[..., Any]) -> Outputs:
    with protected(call) as world:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            returned = invoke(replace(call, fn=fn), stand_ins(call))
        tensors, gradients = state_after(call)
        named = {result_name(path): item for path, item in named_leaves(returned)}
        named |= {name: tensor for name, tensor in tensors.items() if world.has_changed(tensor)}
        return {
            name: Output(
                host(item), dtype_name(item.dtype) if isinstance(item, Tensor) else "float64"
            )
            for name, item in (named | gradients).items()
            if isinstance(item, Tensor | float)
        }
