"""The one table of what JAX's primitives are to a model. `Role` explains its rows."""

from itertools import takewhile

from edgewise._backends.jax.ops import Op
from edgewise._checks.training.graph import Role
from edgewise._core.location import is_own

_ROWS: dict[Role, str] = {
    "reshape": "reshape",
    "detach": "stop_gradient",
    "lookup": "gather",
    "product": "conv_general_dilated dot_general ragged_dot_general",
    "attention": "dot_product_attention_fwd dot_product_attention_fwd_wrapper",
    "reduction": "reduce_max reduce_min reduce_sum",
    "sigmoid": "logistic",
    "log": "log log1p",
    "move": "pbroadcast pvary reshard sharding_constraint",
    "pointwise": "select_n",
}
_ROLES = {name: role for role, names in _ROWS.items() for name in names.split()}
# JAX has no primitive for these functions, so each of their steps has the role.
_FUNCTIONS: dict[str, Role] = {
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "logsumexp": "log_softmax",
}


def role_of(op: Op, shapes: list[tuple[int, ...]], function: str) -> Role:
    """`shapes` are those of its operands."""
    role = _ROLES.get(op.name, "")
    if op.name == "broadcast_in_dim":
        lengths = [[n for n in shape if n != 1] for shape in (shapes[0], op.params["shape"])]
        return "unsqueeze" if lengths[0] == lengths[1] else "expand"
    if role in ("reshape", "detach", "move") or (not role and op.kind in ("move", "cast")):
        return role or "move"
    if role == "reduction" and not op.is_backward and is_within(op, "batchnorm"):
        return "batch_norm"
    if op.is_random and function == "bernoulli":
        return "coin"
    is_pointwise = op.is_pointwise or op.name in ("eq", "ge", "gt", "le", "lt", "ne")
    return _FUNCTIONS.get(function) or role or ("pointwise" if is_pointwise else "")


def is_within(op: Op, word: str) -> bool:
    """Whether a library's class or function with this word in its name has made it."""
    codes = (frame.code for frame in op.users_frames)
    inner = takewhile(lambda code: not is_own(code.co_filename), codes)
    return any(word in code.co_qualname.lower() for code in inner)
