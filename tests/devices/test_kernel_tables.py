"""The tables of what an operation is agree with what the installed frameworks say of themselves."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from jax import lax
from jax.extend import core

from edgewise._backends.jax import kernels as jax_kernels
from edgewise._backends.torch import compat, kernels

pytestmark = pytest.mark.any_device


def overloads():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten" and hasattr(
            getattr(torch.ops.aten, packet, None), overload or "default"
        ):
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


@pytest.fixture(scope="module")
def schemas():
    return [compat.schema(func) for func in overloads()]


def names_with(trait):
    return {name for name, kernel in kernels.TABLE.items() if getattr(kernel, trait)}


def test_every_name_is_an_op_of_pytorch_and_stands_in_one_row(schemas):
    assert not kernels.TABLE.keys() - {schema.name for schema in schemas}
    assert len(kernels.TABLE) == len(" ".join(kernels._ROWS).split())


def test_every_sampler_is_tagged_as_random(schemas):
    tagged = {s.name for s in schemas if torch.Tag.nondeterministic_seeded in s.tags}
    assert names_with("is_sampler") <= tagged


def test_every_fused_attention_for_a_gpu_is_listed(schemas):
    fused = {
        s.name
        for s in schemas
        if re.fullmatch(r"scaled_dot_product_\w+_attention\w*|\w+_attention_forward", s.name)
        and not re.search("backward|for_cpu", s.name)
    }
    assert fused == names_with("is_fused_attention")


# The ops behind each function that PyTorch documents as nondeterministic, where the name differs.
BEHIND = {
    "conv": "convolution_backward",
    "convtranspose": "convolution_backward",
    "embedding": "embedding_dense_backward",
    "gather": "scatter_add",
    "getitem": "index_put",
    "indexselect": "index_add",
    "repeatinterleave": "index_add",
    "interpolate": "upsample_bilinear2d_backward",
    "nllloss": "nll_loss2d_forward",
    "maxpool": "max_pool3d_with_indices_backward",
    "gridsample": "grid_sampler_2d_backward",
}
# They are listed for sparse or quantized tensors, or for which of equal elements they pick.
NOT_FOR_SUMS = {"bmm", "resize", "median"}


def test_every_function_that_pytorch_calls_nondeterministic_is_atomic():
    def plain(name):
        return re.sub(r"_|[123]d|backward", "", name.lower())

    text = inspect.getdoc(torch.use_deterministic_algorithms)
    documented = set(map(plain, re.findall(r"^ +\* :\w+:`torch[\w.]*\.(\w+)`", text, re.MULTILINE)))
    assert len(documented) > 20
    atomic = set(map(plain, names_with("is_atomic")))
    assert not {plain(BEHIND.get(name, name)) for name in documented - NOT_FOR_SUMS} - atomic


def test_every_product_that_autocast_lowers_is_listed_for_tf32():
    """Both lists are of the ops that run on tensor cores. A vector does not."""
    header = (Path(torch.__path__[0]) / "include/ATen/autocast_mode.h").read_text()
    macro = header.partition("#define AT_FORALL_LOWER_PRECISION_FP")[2].partition("\n\n")[0]
    names = {name.strip("_") for name in re.findall(r"_\((\w+)", macro)}
    packets = {name: getattr(torch.ops.aten, name, None) for name in names}
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    basic = {
        name
        for name, packet in packets.items()
        if hasattr(packet, "default") and not packet.default.has_kernel_for_dispatch_key(composite)
    }
    assert {"mm", "convolution"} <= basic
    assert basic - names_with("tf32") == {"mv", "addmv", "addr"}


@pytest.fixture(scope="module")
def primitives():
    import jax._src.lax.lax
    import jax._src.random
    from jax.extend.core import primitives

    modules = lax, primitives, jax._src.lax.lax, jax._src.random
    found = (item for module in modules for item in vars(module).values())
    # Older releases lack this one.
    newer = set() if hasattr(lax, "dot_general_ext") else {"dot_general_ext"}
    return {item.name for item in found if isinstance(item, core.Primitive)} | newer


def jax_names_with(trait):
    return {name for name, kernel in jax_kernels.TABLE.items() if getattr(kernel, trait)}


def test_every_name_is_a_primitive_of_jax(primitives):
    assert not jax_kernels.TABLE.keys() - primitives


def test_every_product_and_every_scatter_of_jax_is_listed(primitives):
    assert {x for x in primitives if re.search("dot_general|^conv_", x)} == jax_names_with(
        "has_tf32"
    )
    # A minimum or a maximum is the same in any order.
    scatters = {x for x in primitives if re.match("(select_and_)?scatter(?!-m[ai])", x)}
    assert scatters <= jax_names_with("is_atomic")


def test_jax_documents_tf32_for_every_precision_but_the_highest():
    text = " ".join(inspect.getdoc(lax.Precision).split())
    levels = re.findall(r"(DEFAULT|HIGHEST|HIGH): .*?On GPU: uses (\w+)", text)
    assert dict(levels) == {
        "DEFAULT": "tensorfloat32",
        "HIGH": "tensorfloat32",
        "HIGHEST": "float32",
    }
