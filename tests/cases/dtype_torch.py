"""PyTorch programs that promote a dtype by accident, and look-alikes that do not."""

import math

import numpy as np
import torch

from tests.cases.casebook import case


@case(
    "torch", "promotes", source="facebookresearch/xformers#325", before="bfloat16", after="float32"
)
def rotary_table_of_default_dtype():
    """A float32 table of cosines lifts bfloat16 queries."""

    def fn(q):
        angles = torch.arange(4.0) * 0.1
        table = angles.cos()
        turned = q * table  # <- here
        return turned.flip(-1)

    return fn, (torch.ones(2, 4, dtype=torch.bfloat16),)


@case("torch", "promotes", before="float16", after="float32")
def where_with_default_zeros():
    """The other branch of a where is built without a dtype; the cast at the end hides it."""

    def fn(x):
        zeros = torch.zeros(x.shape)
        kept = torch.where(x > 0, x, zeros)  # <- here
        return kept.to(x.dtype)

    return fn, (torch.tensor([1.0, -2.0, 3.0], dtype=torch.float16),)


@case("torch", "promotes", source="pytorch/pytorch#179845", before="int64", after="bfloat16")
def positions_rounded_to_bfloat16():
    """Integer positions above 256 collide once they meet a bfloat16 frequency."""

    def fn(frequency):
        positions = torch.arange(256, 260)
        angles = positions * frequency  # <- here
        return angles.sin()

    return fn, (torch.ones(4, dtype=torch.bfloat16),)


@case("torch", "promotes", before="float32", after="float64")
def weights_from_numpy_are_double():
    """Class weights that came from NumPy make the loss float64."""

    def fn(errors):
        weights = torch.from_numpy(np.array([0.2, 0.3, 0.5])).to(errors.device)
        squared = errors.square()
        weighted = squared * weights  # <- here
        return weighted.sum()

    return fn, (torch.ones(3),)


@case(
    "torch",
    "promotes",
    source="pytorch/pytorch#36058",
    before="float16",
    after="float64",
    needs_cpu=True,
)
def tensor_plus_numpy_array():
    """Adding a NumPy array hands the sum to NumPy and its rules."""
    offsets = np.array([1, 2, 3], dtype=np.int32)

    def fn(x):
        halved = x / 2
        moved = halved + offsets  # <- here
        return moved.sum()

    return fn, (torch.ones(3, dtype=torch.float16),)


@case("torch", "promotes", source="HorizonRobotics/alf#874", before="int64", after="float32")
def true_division_of_indices():
    """Writing / for // turns flat indices into floats."""

    def fn(flat):
        column = flat % 4
        row = (flat - column) / 4  # <- here
        return row.long()

    return fn, (torch.tensor([5, 2**26 + 4]),)


@case("torch", "promotes", before="float32", after="bfloat16")
def in_place_update_is_rounded_away():
    """An in-place sum narrows its float32 result to fit the bfloat16 target."""

    def fn(weights, grads):
        updated = weights.clone()
        step = grads * 1e-3
        updated -= step  # <- here
        return updated

    return fn, (torch.ones(3, dtype=torch.bfloat16), torch.ones(3))


@case("torch", "promotes", source="pytorch/pytorch#43049", before="bfloat16", after="float32")
def stack_of_two_half_types():
    """bfloat16 with float16 gives float32, here inside a module."""

    class Pool(torch.nn.Module):
        def forward(self, text, image):
            both = torch.stack([text, image])  # <- here
            return both.mean(0)

    pool = Pool()

    def fn(text, image):
        active = text.relu()
        return pool(active, image)

    return fn, (torch.ones(3, dtype=torch.bfloat16), torch.ones(3, dtype=torch.float16))


@case("torch", "clean")
def scalars_adopt_the_tensor_dtype():
    """Python numbers, and NumPy scalars too, take the dtype of the tensor."""

    def fn(x):
        scaled = x / math.sqrt(8)
        again = scaled * np.sqrt(2.0)
        gated = torch.where(x > 0, 1 - again, 0.0)
        return gated.clamp(0, 6.0)

    return fn, (torch.tensor([1.0, -2.0, 3.0], dtype=torch.bfloat16),)


@case("torch", "clean")
def indices_masks_and_labels():
    """Operands that index or select have another dtype, but none is converted."""

    def fn(table, ids, labels):
        rows = torch.nn.functional.embedding(ids, table)
        masked = rows.masked_fill(rows > 5, 0.0)
        picked = masked.gather(1, labels[:, None])
        return torch.nn.functional.cross_entropy(masked, labels) + picked.mean()

    return fn, (torch.ones(4, 3, dtype=torch.bfloat16), torch.tensor([0, 3]), torch.tensor([1, 2]))


@case("torch", "clean")
def norm_and_attention_widen_inside():
    """rms_norm and attention compute in float32 inside the library and return bfloat16."""

    def fn(x):
        normal = torch.nn.functional.rms_norm(x, (4,))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            normal, normal, normal, is_causal=True
        )
        return mixed.mean()

    return fn, (torch.ones(1, 3, 4, dtype=torch.bfloat16),)
