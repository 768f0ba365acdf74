"""PyTorch programs whose torch.compile result a print does, or does not, change."""

from tests.cases.casebook import case


@case("torch", "changes", source="pytorch/pytorch#183761", mechanism="excess_precision")
def half_product_overflows_when_printed():
    """One fused kernel holds the product in float32; the graph break stores it as a float16 inf."""
    import torch

    def fn(a, b):
        product = a * b
        print("product", product)  # <- here
        return product / b

    def plain(a, b):
        return a * b / b

    fn.plain = plain
    return fn, (
        torch.tensor([300.0, 2.0], dtype=torch.float16),
        torch.tensor([400.0, 3.0], dtype=torch.float16),
    )


@case("torch", "changes", source="pytorch/pytorch#137254", mechanism="pattern_match")
def bias_leaves_the_matmul():
    """A matmul and its bias become one addmm that rounds once, unless a print comes between
    them."""
    import torch

    def fn(x, weight, bias):
        projected = x @ weight
        print("first", projected[0, 0])  # <- here
        return projected + bias

    def plain(x, weight, bias):
        return x @ weight + bias

    fn.plain = plain
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    return fn, tuple(
        torch.rand(shape, generator=generator).bfloat16() for shape in [(8, 16), (16, 8), (8,)]
    )


@case("torch", "unchanged", mechanism="none")
def float32_multiply_add():
    """The print breaks the graph, but CPU kernels do not contract a float32 multiply and add
    anyway. The mark is for a device whose kernels do."""
    import torch

    def fn(a, b, c):
        product = a * b
        print("product", product)  # <- here
        return product + c

    def plain(a, b, c):
        return a * b + c

    fn.plain = plain
    a = torch.tensor([0.1, 0.3, 0.7])
    return fn, (a, a.clone(), -(a * a))
