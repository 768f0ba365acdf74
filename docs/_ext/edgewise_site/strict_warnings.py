"""Warnings are errors in pages, examples, doctests and tests, apart from those listed here."""

import logging
import warnings

# The start of the message, the category and the module that warns. The patterns may not contain
# a colon, since pytest splits on it.
TOLERATED: list[tuple[str, type[Warning], str]] = [
    # PyTorch's own use of TorchScript, on the first forward-mode call or compilation.
    (r"`torch\.jit\.script(_method)?` is deprecated", Warning, r"torch\..*"),
    # torch.compile hides this one after a graph break, in a way that fails if warnings raise.
    (r"The \.grad attribute of a Tensor that is not a leaf", UserWarning, r"torch\._.*"),
    # On a GPU: the first matrix product of a backward pass, and advice from torch.compile.
    (r"Attempting to run cuBLAS, but there was no current CUDA context", UserWarning, ""),
    (r"TensorFloat32 tensor cores for float32 matrix multiplication", UserWarning, r"torch\..*"),
    # A Trainer imports peft, if that is installed.
    (r"Support for Transformers < 5", FutureWarning, ""),
    # The kernel warns about its own code as it shuts down.
    ("", PendingDeprecationWarning, r"ipykernel\..*"),
    # Examples end in plt.show(), for readers who have a screen.
    (r"FigureCanvasAgg is non-interactive", UserWarning, ""),
]


def enable() -> None:
    # A CUDA build of PyTorch logs to stderr when it compiles on a machine with no GPU.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    warnings.simplefilter("error")
    for message, category, module in TOLERATED:
        warnings.filterwarnings("ignore", message, category, module)
