"""Runs check_grad on every float32 sample of PyTorch's own operator database."""

import contextlib
import io
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map_only

import edgewise as ew
from tests.benchmarks.timing import verdict


def as_function(op, sample):
    """The sample as a function of its differentiable tensors, as PyTorch's own tests call it."""
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    varied = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.requires_grad]

    def function(*tensors):
        given = dict(zip(varied, tensors, strict=True))
        first, args, kwargs = tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
        if tensors[0].dtype in (torch.float64, torch.complex128):
            first, args, kwargs = tree_map_only(torch.Tensor, doubled, (first, args, kwargs))
        result = op.gradcheck_wrapper(op.get_op(), first, *args, **kwargs)
        return sample.output_process_fn_grad(result)

    return function, [leaves[i] for i in varied]


def doubled(tensor):
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact else tensor


def passes_gradcheck(function, tensors):
    try:
        inputs = [doubled(tensor.detach()).requires_grad_() for tensor in tensors]
        return torch.autograd.gradcheck(function, inputs, check_undefined_grad=False)
    except Exception:
        return False


def outcome(function, tensors):
    try:
        report = ew.check_grad(function, *tensors, raise_exception=False)
    except Exception as error:
        return "crashed", repr(error)
    return report.verdict, str(report)


def run():
    warnings.simplefilter("ignore")
    counts, ops, left_out, failing = Counter(), set(), Counter(), Counter()
    for op in op_db:
        if not op.supports_autograd or torch.float32 not in op.supported_backward_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        for sample in op.sample_inputs("cpu", torch.float32, requires_grad=True):
            function, tensors = as_function(op, sample)
            if not any(tensor.numel() for tensor in tensors):
                continue
            with contextlib.redirect_stdout(io.StringIO()):
                answer, text = outcome(function, tensors)
            is_trouble = answer not in ("ok", "kink")
            if is_trouble and not passes_gradcheck(function, tensors):
                left_out[op.full_name] += 1
            else:
                ops.add(op.full_name)
                counts[answer] += 1
                failing[op.full_name] += is_trouble
                if is_trouble:
                    print(f"{op.full_name}, {sample.summary()}\n{text}\n", flush=True)
    total, faults = counts.total(), counts["wrong"] + counts["crashed"]
    shares = [
        ("ok", counts["ok"], None),
        ("kink", counts["kink"], None),
        ("undecided", counts["undecided"], 0.02),
        ("wrong or crashed", faults, 0.005),
    ]
    rows = [
        [
            name,
            f"{count:,}",
            f"{count / total:.2%}",
            verdict(count <= limit * total) if limit else "",
        ]
        for name, count, limit in shares
    ]
    named = [
        [title, ", ".join(f"`{name}` ({count})" for name, count in (+found).items()) or "none"]
        for title, found in [("did not pass", failing), ("were left out", left_out)]
    ]
    return [
        (["Verdict", f"Of {total:,} samples of {len(ops)} operators", "Share", "Target"], rows),
        (["Samples that", "Operators"], named),
    ]
