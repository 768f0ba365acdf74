"""Turns a call into a function from a list of tensors to a list of tensors."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from edgewise._backends.torch.arrays import dtype_name
from edgewise._backends.torch.sources import graph_leaves
from edgewise._backends.torch.world import World, short_path
from edgewise._core.backend import PRECISIONS, Unchecked
from edgewise._core.call import Call, place_name
from edgewise._core.state import reachable


class FlatCall:
    """Runs fn twice to learn what it reads and returns. Calling it runs fn again."""

    def __init__(self, call: Call, world: World, exits: ExitStack) -> None:
        if isinstance(call.fn, type) and issubclass(call.fn, torch.autograd.Function):
            raise TypeError(f"fn must be {call.fn.__name__}.apply, got the class itself")
        self.call = call
        self.unchecked: list[Unchecked] = []
        self.notes: list[str] = []
        self._stops_at_backward = False
        self._stand_ins = stand_ins(call)
        for tensor in self._stand_ins.values():
            world.add(tensor)

        with _Backwards() as backwards:
            first = world.explore(self._results)
        world.settle()
        differentiable = [tensor for _, tensor in first if tensor.requires_grad]
        if backwards.losses and all(any(t is s for s in backwards.losses) for t in differentiable):
            self._stops_at_backward = True
            self.notes.append("fn calls backward, so its result was taken to be that first loss.")
            first = world.explore(self._results)
            world.settle()
        second = world.explore(self._results)
        world.settle()
        self.first, self.second = first, second

        older = [t for t in world.tensors.values() if not t.is_leaf]
        for tensor in older:
            hook = tensor.grad_fn.register_prehook(lambda grads: (None,) * len(grads))  # type: ignore[union-attr]
            exits.callback(hook.remove)
        # A kernel may read a parameter's memory with no op that the watch could see.
        in_both = set(_leaves_of(first, older)) & set(_leaves_of(second, older))
        for tensor in _leaves_of(first, older):
            if tensor in in_both:
                world.add(tensor)
        self.inputs = list(self._differentiated(world, {id(tensor) for tensor in in_both}))
        self.inputs.sort(key=lambda found: len(call.args) if found[0] is None else found[0])
        call.require_inputs(
            [argnum for argnum, _, _ in self.inputs], "a tensor with requires_grad=True"
        )

    def _differentiated(
        self, world: World, in_graph: set[int]
    ) -> Iterator[tuple[int | None, str, Tensor]]:
        places = {id(p.item): p for p in self.call.reached if isinstance(p.item, Tensor)}
        own = {id(tensor) for tensor in self._stand_ins.values()}
        unnamed = 0
        for key, tensor in world.tensors.items():
            place = places.get(key)
            is_given = place is not None and not place.is_captured
            is_used = key in world.candidates or key in in_graph
            if key in own or not (is_given or is_used) or not tensor.requires_grad:
                continue
            argnum = place.argnum if place else None
            path = short_path(place.path) if place else f"captured tensor {unnamed}"
            unnamed += place is None
            if not self.call.selects(argnum):
                continue
            if is_plain(tensor):
                yield argnum, path, self._stand_ins.get(key, tensor)
            else:
                reason = "only dense tensors of 16 bits or more can be varied"
                self.unchecked.append(Unchecked(place_name(argnum, path), reason))

    def __call__(self, replacements: Sequence[Tensor] = ()) -> list[Tensor]:
        """fn's floating-point results. With `replacements`, it gets those for its inputs."""
        pairs = zip(self.inputs, replacements, strict=bool(replacements))
        by_id = {id(tensor): new for (_, _, tensor), new in pairs}
        with self._in_modules(by_id):
            return [tensor for _, tensor in self._results(by_id)]

    def replaceable(self) -> set[int]:
        """The ids of the tensors that `replacements` can reach."""
        given = tree_leaves((self.call.args, self.call.kwargs))
        held = [tensor for store in self._parameter_stores() for tensor in store.values()]
        return set(map(id, [*given, *held, *self._stand_ins.values()]))

    def _parameter_stores(self) -> list[dict[str, Any]]:
        return [
            p.item._parameters for p in self.call.reached if isinstance(p.item, torch.nn.Module)
        ]

    @contextmanager
    def _in_modules(self, by_id: dict[int, Tensor]) -> Iterator[None]:
        stores = [(store, dict(store)) for store in self._parameter_stores()] if by_id else []
        try:
            for store, before in stores:
                store.update({name: by_id.get(id(old), old) for name, old in before.items()})
            yield
        finally:
            for store, before in stores:
                store.update(before)

    def _results(self, by_id: dict[int, Tensor] | None = None) -> list[tuple[str, Tensor]]:
        if self._stops_at_backward:
            with suppress(_ReachedBackward), _Backwards(stops=True) as backwards:
                invoke(self.call, self._stand_ins, by_id)
            result = backwards.losses[0]
        else:
            result = invoke(self.call, self._stand_ins, by_id)
        return [
            (path, item if item.layout == torch.strided else item.to_dense())
            for path, item in named_leaves(result)
            if isinstance(item, Tensor) and dtype_name(item.dtype) in PRECISIONS
        ]


def stand_ins(call: Call) -> dict[int, Tensor]:
    """The history of an argument is not part of fn, so a leaf stands in for it. By id."""
    return {
        id(tensor): tensor.detach().requires_grad_()
        for tensor in tree_leaves((call.args, call.kwargs))
        if isinstance(tensor, Tensor) and not tensor.is_leaf
    }


def invoke(call: Call, stand_ins: dict[int, Tensor], by_id: dict[int, Tensor] | None = None) -> Any:
    def substitute(tensor: Tensor) -> Tensor:
        stand_in = stand_ins.get(id(tensor), tensor)
        new = (by_id or {}).get(id(stand_in), stand_in)
        # fn may edit a tensor in place if that is not a leaf.
        return new if stand_in is tensor else new.clone()

    args, kwargs = call.args, call.kwargs
    if stand_ins or by_id:
        args, kwargs = tree_map_only(Tensor, substitute, (args, kwargs))
    return call.fn(*args, **kwargs)


def named_leaves(result: Any) -> Iterator[tuple[str, Any]]:
    for keys, leaf in tree_flatten_with_path(result)[0]:
        found = [(keystr(keys), leaf)] if isinstance(leaf, float) else reachable(leaf, keystr(keys))
        yield from ((path.lstrip("."), item) for path, item in found)


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return is_dense and dtype_name(tensor.dtype) in PRECISIONS


def _leaves_of(results: list[tuple[str, Tensor]], stop_at: list[Tensor]) -> list[Tensor]:
    return graph_leaves([tensor for _, tensor in results], stop_at)


class _ReachedBackward(BaseException):
    pass


class _Backwards(TorchFunctionMode):
    """Notes each tensor that ``backward`` is called on."""

    def __init__(self, stops: bool = False) -> None:
        super().__init__()
        self.stops = stops
        self.losses: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            self.losses.append(tree_leaves(args[0])[0])
            if self.stops:
                raise _ReachedBackward
        return func(*args, **(kwargs or {}))
