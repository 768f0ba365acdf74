"""Saves and restores PyTorch's default random generators: the CPU's and each accelerator's."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgewise._backends.torch import compat

# These set up their generators at their first use.
_LAZY: list[Any] = [torch.cuda, torch.xpu]


class RandomState(NamedTuple):
    cpu: Tensor
    mps: Tensor | None
    # For each of `_LAZY`: the state of each device, or before its first use, the seeds that wait.
    lazy: list[list[Tensor] | compat.PendingSeeds]


def random_state() -> RandomState:
    return RandomState(
        torch.get_rng_state(),
        torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
        [
            [generator.get_state() for generator in module.default_generators]
            if module.is_initialized()
            else compat.PendingSeeds(module)
            for module in _LAZY
        ],
    )


def state_bytes(device: torch.device, generator: torch.Generator | None = None) -> bytes:
    """The state of `generator`, or else of the device's default one, to serve as a key."""
    if generator is not None:
        state = generator.get_state()
    elif device.type == "cpu":
        state = torch.get_rng_state()
    else:
        state = torch.get_device_module(device).get_rng_state(device)
    return state.numpy().tobytes()


def set_random_state(state: RandomState, reseeds_cudnn: bool = False) -> None:
    """cuDNN's recurrent layers keep a dropout state, which goes on unless `reseeds_cudnn`."""
    torch.set_rng_state(state.cpu)
    if state.mps is not None:
        torch.mps.set_rng_state(state.mps)
    for module, saved in zip(_LAZY, state.lazy, strict=True):
        if isinstance(saved, list):
            for generator, own in zip(module.default_generators, saved, strict=True):
                target = generator if reseeds_cudnn else _alias_of(generator)
                target.set_state(own)
        elif module.is_initialized():
            # The first use came since, so each generator goes back to the start of its sequence.
            for generator in module.default_generators:
                generator.manual_seed(generator.initial_seed())
            saved.apply()
        else:
            saved.queue_again()


def _alias_of(generator: torch.Generator) -> torch.Generator:
    """Setting a CUDA generator's state makes cuDNN reseed. Setting it through an alias does not."""
    with suppress(NotImplementedError):
        return generator.graphsafe_get_state()
    return generator
