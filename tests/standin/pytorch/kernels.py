"""Registers a Python function as the CUDA kernel of an op."""

import warnings

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def register(name, function, key="CUDA"):
    # PyTorch warns when a kernel takes the place of a composite one.
    with warnings.catch_warnings(action="ignore"):
        _library.impl(name, function, key)


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.detach().to(device)
    return type(value)(moved(x, device) for x in value) if type(value) in (list, tuple) else value


def kernel(*names, results_on_host=(), wants_device_tensors=False):
    """The function gets copies of the operands on the host, and returns new tensors."""

    def decorate(function):
        def run(*args, out=None, **kwargs):
            with (
                torch._C.DisableTorchFunction(),
                torch._C._DisableTorchDispatch(),
                torch._C._DisableAutocast(),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                if any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in args):
                    raise RuntimeError(
                        f"Expected all tensors to be on the same device ({names[0]})"
                    )
                result = function(*(args if wants_device_tensors else moved(args, "cpu")), **kwargs)
                if out is not None:
                    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(
                        result
                    )
                if not results_on_host:
                    return moved(result, "cuda")
                places = ("cpu" if i in results_on_host else "cuda" for i in range(len(result)))
                return tuple(map(moved, result, places))

        for name in names:
            register(name, run)
        return function

    return decorate
