"""Finds the tensors that a call touches, and undoes what it does to them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from edgewise._backends.torch.arrays import dtype_name, tensors_in
from edgewise._backends.torch.modes import EagerDispatchMode, uncompiled
from edgewise._core.call import Call, place_name

# An op and the shape of its result.
Draw = tuple[Any, torch.Size]


class World:
    """The state that exists before the call. `reset` goes between runs, and `close` at the end."""

    def __init__(self, call: Call) -> None:
        # Tensors that outlive a run, by id.
        self.tensors: dict[int, Tensor] = {}
        # Read by the last run and not made by it. Holding them keeps their ids from being reused.
        self.candidates: dict[int, Tensor] = {}
        self.dtypes: set[str] = set()
        # How many booleans or floats the last run read into Python.
        self.tests_read = 0
        self.draws: dict[Draw, torch.dtype] = {}
        self._python = call.snapshot(is_model)
        self._backups: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
        self._written: set[int] = set()
        self._grads: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._generators: dict[object, Callable[[], object]] = {
            "cpu": partial(torch.set_rng_state, torch.get_rng_state())
        }
        if torch.cuda.is_initialized():
            self._generators["cuda"] = partial(
                torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()
            )
        for place in call.reached:
            if isinstance(place.item, Tensor):
                if is_lazy(place.item):
                    raise ValueError("a lazy module is not initialized: call it once first")
                self.add(place.item)
            elif isinstance(place.item, torch.Generator):
                self.remember(place.item)

    def add(self, tensor: Tensor) -> None:
        if id(tensor) in self.tensors:
            return
        self.tensors[id(tensor)] = tensor
        self.set_grad_aside(tensor)
        if not tensor.is_inference():
            self._versions.append((tensor, tensor._version))

    def set_grad_aside(self, tensor: Tensor) -> None:
        if (tensor.is_leaf or tensor.retains_grad) and id(tensor) not in self._grads:
            self._grads[id(tensor)] = tensor, tensor.grad
            tensor.grad = None

    def back_up(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._backups:
            self._backups[storage._cdata] = storage, storage.clone()

    def back_up_all(self) -> None:
        """For a run that is not watched: all that the call can be seen to reach."""
        for tensor in self.tensors.values():
            if _storage_of(tensor) is not None:
                self.back_up(tensor)
        for tensor, grad in self._grads.values():
            # A step may add to the gradient that it finds.
            tensor.grad = None if grad is None else grad.clone()

    def has_changed(self, tensor: Tensor) -> bool:
        """True also for a tensor that the run made."""
        pair = self._backups.get(_storage_of(tensor) or 0)
        return pair is None or not _equal(*pair)

    def remember(self, generator: torch.Generator) -> None:
        restore = partial(generator.set_state, generator.get_state())
        self._generators.setdefault(generator._cdata, restore)  # type: ignore[attr-defined]

    def is_written(self, tensor: Tensor) -> bool:
        return _storage_of(tensor) in self._written

    def explore(self, run: Callable[[], Any]) -> Any:
        """Run under watch. A tensor that two such runs read, and neither made, is captured."""
        with uncompiled(), _Watch(self):
            return run()

    def settle(self) -> None:
        """Note which memory the runs so far wrote to, and reset it."""
        self._written |= {key for key, pair in self._backups.items() if not _equal(*pair)}
        self.reset()

    def reset(self) -> None:
        self._python.restore()
        for restore in self._generators.values():
            restore()
        for key in self._written:
            storage, backup = self._backups[key]
            if storage.nbytes() != backup.nbytes():
                storage.resize_(backup.nbytes())
            storage.copy_(backup)
        for tensor, _ in self._grads.values():
            tensor.grad = None

    def close(self) -> None:
        self.settle()
        for tensor, grad in self._grads.values():
            tensor.grad = grad
        # Or a graph that the caller still holds would refuse to run backward.
        tensors, versions = zip(*self._versions, strict=True) if self._versions else ((), ())
        torch._C._autograd._unsafe_set_version_counter(tensors, versions)

    @contextmanager
    def holding(self, data: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
        """Make one run, during which each tensor holds other data.

        Only in this way does a value reach a tensor that was captured, wherever it is kept.
        """
        originals = [(tensor, tensor.data) for tensor, _ in data]
        try:
            for tensor, replacement in data:
                tensor.data = replacement
            yield
        finally:
            for tensor, original in originals:
                tensor.data = original
            self.reset()


@contextmanager
def protected(call: Call) -> Iterator[World]:
    """For one run at full speed, after which everything is put back."""
    world = World(call)
    try:
        world.back_up_all()
        yield world
    finally:
        world.close()


def state_after(call: Call) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Every tensor that the call reaches after it has run, and their gradients, by name."""
    tensors = {
        place_name(place.argnum, short_path(place.path)): place.item
        for place in call.again().reached
        if isinstance(place.item, Tensor)
    }
    grads = {name: tensor.grad for name, tensor in tensors.items() if tensor.is_leaf}
    return tensors, {f"the gradient of {name}": g for name, g in grads.items() if g is not None}


def short_path(path: str) -> str:
    """The name that ``named_parameters`` would give."""
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", path).lstrip(".")


class _Watch(EagerDispatchMode):
    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self.made: set[int | None] = {None}
        self.earlier, world.candidates = world.candidates, {}
        world.tests_read = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        world, operands = self.world, (*args, *(kwargs or {}).values())
        read = set()
        for tensor in tensors_in(operands):
            read.add(storage := _storage_of(tensor))
            if storage not in self.made:
                world.back_up(tensor)
                world.candidates[id(tensor)] = tensor
                world.set_grad_aside(tensor)
                if id(tensor) in self.earlier:
                    world.add(tensor)
        for operand in operands:
            if isinstance(operand, torch.Generator):
                world.remember(operand)
        result = func(*args, **(kwargs or {}))
        world.tests_read += isinstance(result, bool | float)
        for tensor in tensors_in(result):
            world.dtypes.add(dtype_name(tensor.dtype))
            self.made |= {_storage_of(tensor)} - read
            if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
                world.draws.setdefault((func, tensor.shape), tensor.dtype)
        return result


def is_model(item: object) -> bool:
    return isinstance(item, torch.nn.Module | torch.optim.Optimizer | torch.amp.GradScaler)


def _storage_of(tensor: Tensor) -> int | None:
    has_memory = torch._C._has_storage(tensor) and not tensor._is_zerotensor()
    return tensor.untyped_storage()._cdata if has_memory else None


def _equal(first: UntypedStorage, second: UntypedStorage) -> bool:
    size = first.nbytes()
    if size != second.nbytes():
        return False
    word = torch.int64 if size % 8 == 0 else torch.uint8
    return torch.equal(
        *(torch.empty(0, dtype=word, device=s.device).set_(s) for s in (first, second))
    )
