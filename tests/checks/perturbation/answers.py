"""What the tests of find_perturbation share."""

import jax
import numpy as np

from tests.core.diagnostics import lines_of

X = np.arange(1, 257, dtype=np.float32)


def on_gpu():
    return jax.default_backend() == "gpu"


def blamed(report):
    return lines_of(*report.culprits)
