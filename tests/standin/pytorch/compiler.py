"""What takes Inductor's place for the device, for which it would write Triton kernels.

A graph of elementwise ops is compiled for the CPU, so it is really fused, and hides its ops as a
Triton kernel does. Any other graph runs op by op.
"""

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.standin.pytorch.kernels import aten, moved

_inductor = torch._TorchCompileInductorWrapper.__call__
_DRAWS = (aten.rand_like.default, aten.randn_like.default)


def _can_be_fused(graph, inputs, options):
    others = (aten._to_copy.default, *(() if options.get("fallback_random") else _DRAWS))
    ops = [node for node in graph.graph.nodes if node.op == "call_function"]
    is_static = all(torch.is_tensor(x) and x.is_cuda for x in inputs)
    return is_static and all(
        (node.target in others or torch.Tag.pointwise in getattr(node.target, "tags", ()))
        and "device" not in node.kwargs
        for node in ops
    )


def _fused_on_the_host(graph, options):
    compiled = None

    def run(*inputs):
        nonlocal compiled
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            inputs = moved(list(inputs), "cpu")
            compiled = compiled or torch._inductor.compile(graph, inputs, options)
            return moved(list(compiled(*inputs)), "cuda")

    return run


def _compile(wrapper, graph, inputs, **options):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.graph import GraphLowering

    values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
    if not any(torch.is_tensor(value) and value.is_cuda for value in values):
        return _inductor(wrapper, graph, inputs, **options)

    def compile_pass(graph, inputs):
        if _can_be_fused(graph, inputs, wrapper.config):
            return make_boxed_func(_fused_on_the_host(graph, wrapper.config))
        if GraphLowering.save_output_code:
            GraphLowering.save_output_code(graph.code)
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=compile_pass)(graph, inputs)


torch._TorchCompileInductorWrapper.__call__ = _compile
