"""Results live on the device that --device names."""

import queue

import jax
import jax.numpy as jnp
import pytest
import torch

import edgewise as ew
from edgewise._limits import devices_of
from edgewise_site import placement
from edgewise_site.device import DeviceError


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.getoption("--device")


def test_jax_uses_the_device_even_if_it_was_imported_first(device):
    assert jax.config.jax_platforms == {"cpu": "cpu", "gpu": "cuda,cpu"}[device]


def test_a_matmul_and_its_gradient_are_on_the_device(device):
    x = torch.ones(4, 4, requires_grad=True)
    results = [x @ x, *torch.autograd.grad((x @ x).sum(), x)]
    results += jax.jit(jax.value_and_grad(lambda x: (x @ x).sum()))(jnp.ones((4, 4)))
    assert [devices_of(result) for result in results] == [{device}] * 4


@pytest.mark.parametrize("diagnostic", [ew.check_grad, ew.find_nonfinite, ew.find_promotions])
def test_a_diagnostic_runs_fn_on_the_device(diagnostic, device):
    # The diagnostic would undo additions to a set.
    seen = queue.SimpleQueue()

    def fn(x):
        seen.put(devices_of(x.sin()))
        return x.sin()

    diagnostic(fn, torch.ones(3, requires_grad=True))
    assert {name for _ in range(seen.qsize()) for name in seen.get()} == {device}


def test_the_frameworks_share_the_gpu(device):
    if device != "gpu":
        pytest.skip("needs --device gpu")
    held = jnp.ones(2**24).block_until_ready(), torch.ones(2**24)
    free, total = torch.cuda.mem_get_info()
    # By default, JAX preallocates three quarters of the memory.
    assert free > total / 4
    assert [devices_of(array) for array in held] == [{"gpu"}] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1, device="meta"),
        lambda: {"deep": [(torch.ones(1, device="meta"),)]},
        lambda: torch.nn.Sequential(torch.nn.Linear(1, 1, device="meta")),
    ],
    ids=["tensor", "nested", "model"],
)
def test_a_tensor_on_another_device_is_named(make, device):
    with pytest.raises(DeviceError, match=f"on the {device}, but `stray` is on meta$"):
        placement.require(device, {"fine": [torch.ones(1), jnp.ones(1)], "stray": make()})


def test_a_run_that_landed_on_another_device_is_refused(device):
    other = {"cpu": "gpu", "gpu": "cpu"}[device]
    with pytest.raises(DeviceError, match=f"a new array is on {device}, `x` is on {device}"):
        placement.require(other, {"x": jnp.ones(1)})


def test_a_test_cannot_hand_a_diagnostic_a_tensor_on_another_device():
    with pytest.raises(DeviceError, match="`arguments` is on meta"):
        ew.find_promotions(torch.sin, torch.ones(1, device="meta"))
