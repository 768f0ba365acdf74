"""Gathers a program's implicit conversions by line, and words the cause and the cure."""

import ast
import linecache
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from edgewise._call import describe_call
from edgewise._promotions.conversion import Conversion, Operand
from edgewise._promotions.report import Promotion, PromotionReport
from edgewise._stack import Site


def find_promotions(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    framework: str | None = None,
) -> PromotionReport:
    """Find each line where ``fn(*args)`` converts array data to another dtype unasked.

    A JAX function is traced, and a PyTorch one is run once. What it changes is put back.

    Args:
        fn: A function, a model or a whole training step. It may be compiled.
        *args: Its arguments, which may be nested.
        kwargs: Keyword arguments for `fn`.
        framework: ``"jax"`` or ``"torch"``, for when the arguments do not show it.

    >>> import jax.numpy as jnp
    >>> import numpy as np
    >>> x = jnp.ones(3, jnp.bfloat16)
    >>> [(p.op, p.before, p.after) for p in find_promotions(lambda x: x / np.sqrt(2), x).promotions]
    [('div', 'bfloat16', 'float32')]
    >>> find_promotions(lambda x: x / 2**0.5, x).ok
    True
    """
    call = describe_call(fn, args, kwargs, None)
    backend = call.backend(framework)
    conversions, unchecked = backend.conversions(call)
    first: dict[object, Conversion] = {}
    counts: Counter[object] = Counter()
    for conversion in conversions:
        site = conversion.site
        key = site.lines[0], site.op, conversion.converted.dtype, conversion.after
        first.setdefault(key, conversion)
        counts[key] += 1
    cast = "{}.astype(jnp.{})" if backend.__name__.endswith("jax") else "{}.to(torch.{})"
    promotions = (_promotion(conversion, counts[key], cast) for key, conversion in first.items())
    return PromotionReport(tuple(promotions), tuple(unchecked))


def _promotion(conversion: Conversion, count: int, cast: str) -> Promotion:
    site = conversion.site
    line, *callers = site.lines
    return Promotion(
        line.filename,
        line.lineno,
        site.op,
        conversion.converted.dtype,
        conversion.after,
        *_cause_and_advice(conversion, cast),
        count,
        site.module,
        tuple(callers),
    )


def _cause_and_advice(conversion: Conversion, cast: str) -> tuple[str, str]:
    site, converted, cause = conversion.site, conversion.converted, conversion.cause
    before, after = converted.dtype, conversion.after

    def written(operand: Operand | None, dtype: str) -> str:
        code = _source_of(site, operand) if operand else None
        if operand and code and not operand.shape and code.startswith(("np.", "numpy.")):
            return f"`float({code})`"
        return f"`{cast.format(code, dtype)}`" if code else f"`{cast.format('', dtype)}` on it"

    if conversion.reason == "layer":
        advice = f"Give the layer `dtype=jnp.{before}`, or `dtype=jnp.{after}` if that is meant."
        return "a Flax layer with no `dtype`, which takes the widest that it meets", advice
    if conversion.reason == "numpy":
        advice = f"Make it a tensor first, with `torch.as_tensor(…, dtype=torch.{before})`."
        return "a NumPy operand, which hands the operation to NumPy and its rules", advice
    if cause is None:
        advice = (
            "Use `//` if you mean whole numbers. Otherwise" if "div" in site.op else "To keep it,"
        )
        return (
            "the operation, which has no integer form",
            f"{advice} write {written(converted, after)}.",
        )
    code = _source_of(site, cause)
    kind = "array" if cause.shape else "scalar"
    described = f"{'an' if cause.dtype[0] == 'i' else 'a'} {cause.dtype} {kind}"
    described += f" of shape {cause.shape}" if cause.shape else ""
    described = f"`{code}`, {described}" if code else described
    if conversion.reason == "weak":
        advice = "It was made from Python numbers, so it has no dtype of its own: give it one."
    elif conversion.reason == "store":
        advice = (
            f"The value is rounded as it is stored. Keep the target in {before}, or write "
            f"{written(converted, after)} if that is meant."
        )
    elif "int" in before and "int" not in after:
        advice = f"Large integers are rounded. If that is safe, write {written(converted, after)}."
    else:
        advice = f"To stay in {before}, use {written(cause, before)}."
    return described, advice


def _source_of(site: Site, operand: Operand) -> str | None:
    """The operand as it is written, if the operation is a binary operator."""
    if not site.frames or operand.position not in (0, 1):
        return None
    frame = site.frames[0]
    first, last, start, end = frame.span
    if first is None or last is None:
        return None
    lines = [line.encode() for line in linecache.getlines(frame.code.co_filename)[first - 1 : last]]
    if not lines:
        return None
    lines[-1] = lines[-1][:end]
    text = " ".join(b"".join(lines)[start:].decode().split())
    try:
        node = ast.parse(text).body[0]
    except (SyntaxError, IndexError):
        return None
    match node:
        case (
            ast.Expr(ast.BinOp(left, _, right))
            | ast.Expr(ast.Compare(left, _, [right]))
            | ast.AugAssign(left, _, right)
        ):
            side = (left, right)[operand.position]
            is_atom = isinstance(
                side, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Constant
            )
            return ast.unparse(side) if is_atom else f"({ast.unparse(side)})"
    return None
