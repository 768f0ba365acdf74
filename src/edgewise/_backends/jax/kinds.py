"""The one table of what JAX's primitives do with values. `Kind` explains its rows."""

from edgewise._core.ops import Kind

_ROWS: dict[Kind, str] = {
    "move": """broadcast_in_dim concatenate copy copy_p device_put dynamic_slice
        dynamic_update_slice expand_dims gather pad reduce_precision reshape rev slice split squeeze
        stack stop_gradient tile transpose unstack""",
    "cast": "convert_element_type",
    "select": "reduce_max reduce_min select_n",
    "clamp": "clamp max min",
    "decide": "argmax argmin ceil eq floor ge gt le lt ne round sign sort top_k",
    "count": "cumsum iota",
    "log": "log",
    "saturate": "erf logistic tanh",
    "root": "acos acosh asin cbrt pow sqrt",
}
KINDS = {name: kind for kind, names in _ROWS.items() for name in names.split()}
