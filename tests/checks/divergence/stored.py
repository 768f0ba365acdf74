"""The program of the stored traces. Those files stay as they were released.

For a new format, run this in its folder, so that the trace names no path:

    python -c "exec(compile(open('stored.py').read(), 'stored.py', 'exec'))" format_2.trace
"""

import sys

import torch
import torch.nn.functional as F

import edgewise


def wave(*shape, frequency):
    """No random generator is sure to stay the same from release to release."""
    steps = torch.arange(shape[0] * shape[1], dtype=torch.float64)
    return (steps.square() * frequency).sin().view(shape).float()


def inputs():
    return wave(3, 8, frequency=0.37)


def program(dtype=torch.float32, approximate="none"):
    first = wave(8, 12, frequency=0.11).to(dtype).requires_grad_()
    second = wave(12, 2, frequency=0.23).to(dtype).requires_grad_()

    def forward(x):
        hidden = F.gelu(x @ first, approximate=approximate)
        return {"scores": hidden @ second, "count": len(x), "name": "two layers"}

    return forward


if __name__ == "__main__":
    edgewise.save_trace(sys.argv[1], program(), inputs(), grad=True)
