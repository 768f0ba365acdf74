"""CUDA's softmax can take float16 and give float32, which the CPU's kernel refuses."""

from tests.standin.pytorch.kernels import aten, kernel


def _register(name):
    @kernel(name)
    def forward(x, dim, half_to_float):
        return getattr(aten, name)(x.float() if half_to_float else x, dim, False)

    @kernel(f"{name}_backward_data")
    def backward(grad, result, dim, input_dtype):
        gradient = getattr(aten, f"{name}_backward_data")(grad, result, dim, grad.dtype)
        return gradient.to(input_dtype)


_register("_softmax")
_register("_log_softmax")
