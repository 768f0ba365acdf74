"""
Audit a mixed-precision model (PyTorch)
=======================================

A PyTorch model has bfloat16 weights, but two float32 tables widen its activations in every block.
A cast at the end of the block hides that from any check of its output.

The guide to :doc:`type promotion </guides/type-promotion>` explains the rules.
"""

import matplotlib.pyplot as plt
import torch

import edgewise as ew

LENGTH, WIDTH = 256, 64


class Block(torch.nn.Module):
    def __init__(self, table_dtype):
        super().__init__()
        self.project = torch.nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)
        # Plain attributes, which Module.to() does not convert.
        self.positions = torch.randn(LENGTH, WIDTH).to(table_dtype)
        self.mask = torch.full((LENGTH, LENGTH), -torch.inf).triu(1).to(table_dtype)

    def forward(self, x):
        keys = self.project(x) + self.positions
        scores = x @ x.T / WIDTH + self.mask
        return x + (scores.softmax(-1) @ keys).to(x.dtype)


def build(table_dtype):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(Block(table_dtype) for _ in range(12)))


model, x = build(torch.float32), torch.randn(LENGTH, WIDTH, dtype=torch.bfloat16)
report = ew.find_promotions(model, x)
print(report)

ew.claim(
    "The output is bfloat16, yet two lines each promote in all 12 blocks.",
    model(x).dtype == torch.bfloat16 and [p.count for p in report.promotions] == [12, 12],
)

# %%
# Give the tables the model's dtype, and compare what autograd keeps for the backward pass.


def saved_mebibytes(model):
    sizes = {torch.bfloat16: {}, torch.float32: {}}

    def record(tensor):
        sizes[tensor.dtype][tensor.untyped_storage().data_ptr()] = tensor.nbytes / 2**20
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        model(x)
    return [sum(by_address.values()) for by_address in sizes.values()]


mended = build(torch.bfloat16)
narrow, wide = zip(saved_mebibytes(model), saved_mebibytes(mended), strict=True)

# sphinx_gallery_alt_text = "Without the float32 tables, far less memory is saved."
figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
labels = ["float32 tables", "bfloat16 tables"]
axes.bar(labels, narrow, label="in bfloat16")
axes.bar(labels, wide, bottom=narrow, label="in float32")
axes.set(ylabel="saved for the backward pass (MiB)", title="What two promotions cost")
axes.legend()
plt.show()

before, after = (sum(pair) for pair in zip(narrow, wide, strict=True))
ew.claim(
    f"Now nothing is promoted, and the saved tensors take {after:.1f} MiB, not {before:.1f}.",
    ew.find_promotions(mended, x).ok and wide[1] == 0 and after < 0.7 * before,
)
