"""The one table of what PyTorch's operations do with values. `Kind` explains its rows."""

from edgewise._core.ops import Kind

_ROWS: dict[Kind, str] = {
    "move": """cat clone constant_pad_nd embedding flip gather index index_copy index_put
        index_select lift_fresh local_scalar_dense masked_select repeat roll select_backward
        slice_backward stack""",
    "cast": "copy to_copy",
    "select": "amax amin masked_fill max min tril triu where",
    "clamp": "clamp clamp_max clamp_min hardtanh maximum minimum",
    "decide": """argmax argmin bucketize ceil eq floor ge gt le leaky_relu_backward lt
        max_pool2d_with_indices max_pool3d_with_indices multinomial ne round searchsorted sgn sign
        sort threshold_backward topk trunc""",
    "count": "arange cumsum linspace",
    "log": "log log_sigmoid_forward log_softmax logsumexp",
    "saturate": "erf sigmoid softmax tanh",
    "root": "acos acosh asin pow sqrt",
}
KINDS = {name: kind for kind, names in _ROWS.items() for name in names.split()}
