"""All that the backend uses of PyTorch's private API. It is tried on 2.11, 2.13 and 2.14."""

import copy
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.attention
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from edgewise._core import guards

MODULE_CALL = torch.nn.Module._call_impl.__code__
ENGINE = torch.autograd.graph._engine_run_backward.__code__
# GradScaler's test of the gradients. Its second argument receives the answer.
SCALER_TEST = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
CUDNN_RNN = torch.ops.aten._cudnn_rnn.default

SET_GRAD_MODE = torch._C._set_grad_enabled
# torch.compile marks the tensors that it saves with their dynamic dimensions.
COMPILER_ATTRIBUTES = ("._dynamo_",)

current_node = torch._C._current_autograd_node
without_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = _disable_current_modes


# Modes and the compiler


class DispatchMode(TorchDispatchMode):
    """A mode under which compiled functions still run compiled, and keep their caches."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default imports torch.compile's machinery, which takes seconds. See never_compiled.
        return False


_SKIP = eval_frame._FrameAction.SKIP
_SKIP_WITH_CALLEES = eval_frame._FrameExecStrategy(_SKIP, _SKIP)
_SKIP_WITHOUT_CALLEES = eval_frame._FrameExecStrategy(_SKIP, eval_frame._FrameAction.DEFAULT)


def never_compiled(function: Any) -> Any:
    """Keeps torch.compile off a function and its callees, which a compiled step may call."""
    eval_frame.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return function


def runs_uncompiled(function: Any) -> Any:
    """Keeps torch.compile off a function, but not off its callees."""
    eval_frame.set_code_exec_strategy(function.__code__, _SKIP_WITHOUT_CALLEES)
    return function


def never_traced(function: Any) -> Any:
    """Keeps torch.compile off a function even if compiled code calls it, with a graph break."""
    return _disable_dynamo(function)


@contextmanager
def unobserved() -> Iterator[None]:
    """Ops on plain tensors go straight to their kernels, past modes and transforms."""
    with without_function_modes(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def dispatch_modes() -> list[Any]:
    """The active dispatch modes, outermost first."""
    return [torch._C._get_dispatch_stack_at(i) for i in range(torch._C._len_torch_dispatch_stack())]


def set_dispatch_modes(modes: Sequence[Any]) -> None:
    """For a mode that is switched on and off outside of any ``with`` block."""
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def is_tracing() -> bool:
    """Whether ops are being turned into a program, or run under a transform such as ``vmap``."""
    is_compiling = torch._guards.CompileContext.try_get() or torch._guards.TracingContext.try_get()
    is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
    return bool(is_compiling) or is_transformed or torch._C._is_tracing()


def without_autocast() -> AbstractContextManager[object]:
    return torch._C._DisableAutocast()


COMPILER_MODULE = "torch._dynamo.output_graph"


def wrapping_compiled_graphs(wrap: Callable[..., Any]) -> AbstractContextManager[None]:
    """`wrap` gets each graph that torch.compile captures, and a function that compiles it."""

    def call_compiler(original: Any, output: Any, graph: Any, *args: Any) -> Any:
        return wrap(graph, partial(original, output, graph, *args))

    owner = sys.modules[COMPILER_MODULE].OutputGraph
    return guards.patched(owner, "call_user_compiler", call_compiler)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The model within ``torch.compile`` and the wrappers for several devices."""
    parallel = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
    name = "module" if isinstance(module, parallel) else "_orig_mod"
    return unwrapped(module._modules[name]) if name in module._modules else module  # type: ignore[arg-type]


def uncompiled() -> AbstractContextManager[object]:
    """Runs compiled functions eagerly, so that modes see their ops."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    stance: AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance


def unprofiled_compiler() -> AbstractContextManager[object]:
    """What torch.compile does as it compiles is no state of the user's, and is slow to follow."""

    def compile_frame(original: Any, *args: Any, **kwargs: Any) -> Any:
        with guards.Unprofiled():
            return original(*args, **kwargs)

    module = sys.modules.get("torch._dynamo.convert_frame")
    return guards.patched(module, "_compile", compile_frame) if module else nullcontext()


def is_replayed_by_compiler(caller: FrameType | None) -> bool:
    """Whether the caller of a graph's `replay`, past any wrappers, is ``torch.compile``."""
    while caller:
        module = str(caller.f_globals.get("__name__"))
        if not module.startswith(("edgewise.", "torch._dynamo.eval_frame", "torch._compile")):
            return module.startswith(("torch._inductor.", "torch._dynamo.backends."))
        caller = caller.f_back
    return False


def starts_compiled_code(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename


@contextmanager
def compiling_without_limit(receive_code: Callable[[str], None]) -> Iterator[None]:
    # Importing the compiler takes seconds, which the other diagnostics need not spend.
    from torch._inductor.graph import GraphLowering

    before, GraphLowering.save_output_code = GraphLowering.save_output_code, receive_code
    try:
        # Past the limit, a function would silently run uncompiled.
        with torch._dynamo.config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20):
            yield
    finally:
        GraphLowering.save_output_code = before


@contextmanager
def using_onednn(is_used: bool) -> Iterator[None]:
    """The public switch sets other flags too, and warns of them."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(is_used)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


def ignoring_attention_choices() -> AbstractContextManager[None]:
    """Within the block, ``sdpa_kernel`` changes nothing."""
    return guards.patched(torch.nn.attention, "_sdpa_kernel", lambda *_, **__: None)


def is_under_autocast() -> bool:
    """Within an op autocast is off, and only the depth of its blocks shows it."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def wrapping_backends(wrap: Callable[[Any], Any]) -> AbstractContextManager[object]:
    """Compiled functions use `wrap` of their backend. The public `force_backend` hides which."""
    from torch._dynamo import eval_frame as frames

    def choose(original: Any, callback: Any) -> Any:
        if callback in (False, None) or callback in wrapped:
            return callback
        wrapped.append(frames._create_wrapped_callback(wrap(frames.innermost_backend(callback))))
        return wrapped[-1]

    wrapped: list[Any] = []
    return guards.patched(frames, "_callback_from_stance", choose, never_compiled)


def compiled_with(backend: Any, graph: Any, args: Sequence[Any]) -> Any:
    """A backend may edit its graph, and must not find what was noted of the whole one."""
    graph = copy.deepcopy(graph)
    for node in graph.graph.nodes:
        node.meta.pop("example_value", None)
    return backend(graph, list(args))


def is_scripted(item: Any) -> bool:
    return issubclass(type(item), torch.jit.ScriptModule | torch._C.ScriptFunction)


@contextmanager
def seeing_torchscript(on_call: Callable[[str], None]) -> Iterator[None]:
    """Gives `on_call` the name of each scripted or traced function or method that is called."""

    def announcing(original: Any) -> Any:
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            on_call(self.name)
            return original.__get__(self)(*args, **kwargs)

        return call

    with ExitStack() as undo:
        for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
            # `guards.patched` would use getattr, whose result no longer binds to an instance.
            original = vars(kind)["__call__"]
            undo.callback(setattr, kind, "__call__", original)
            kind.__call__ = announcing(original)  # type: ignore[method-assign]
        yield


# Operators


class Schema(NamedTuple):
    name: str
    parameters: tuple[str, ...]
    # The parameters that it writes to, and those of them that it does not read.
    written: tuple[str, ...]
    outs: tuple[str, ...]
    # Whether it returns or edits its first argument, and whether its results are new memory.
    aliases: bool
    allocates: bool
    takes_tensors: bool
    tags: Sequence[torch.Tag]
    namespace: str
    # An op is handed over without the arguments that have these values.
    defaults: dict[str, Any]
    # Whether it has the tag of a random op. Comparing tags is slow.
    can_be_random: bool = False


@cache
def schema(func: Any) -> Schema:
    if not hasattr(func, "_schema"):
        return Schema(func.name(), (), (), (), False, False, True, (), "higher_order", {})
    name, arguments = func.overloadpacket.__name__.strip("_"), func._schema.arguments
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    # These kinds do not declare what they write.
    if name.endswith(("batch_norm", "batch_norm_update_stats", "gather_stats_with_counts")):
        written = "running_mean", "running_var"
    elif name == "cudnn_rnn":
        written = ("dropout_state",)
    elif func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_"):
        written = (arguments[0].name,)
    # lift_fresh introduces a tensor made from Python data; nothing else holds that yet.
    aliases = bool(arguments and arguments[0].alias_info) and name != "lift_fresh"
    is_new = not any(result.alias_info for result in func._schema.returns) and "unsafe" not in name
    return Schema(
        name=name,
        parameters=tuple(a.name for a in arguments),
        written=written,
        outs=tuple(a.name for a in arguments if a.is_out),
        aliases=aliases,
        allocates=is_new and func.namespace == "aten",
        takes_tensors=any("Tensor" in str(a.type) for a in arguments),
        tags=func.tags,
        namespace=func.namespace,
        defaults={a.name: a.default_value for a in arguments if a.has_default_value()},
        can_be_random=torch.Tag.nondeterministic_seeded in func.tags,
    )


def in_place_variant(func: Any) -> Any:
    packet = getattr(torch.ops.aten, f"{func.overloadpacket.__name__}_")
    return getattr(packet, func._overloadname)


def is_written_in_python(func: Any) -> bool:
    """Whether it is an op of ``torch.library.custom_op``."""
    return getattr(func, "_name", "") in torch._library.custom_ops.OPDEFS


def call_with_mode_inside(
    mode: DispatchMode, device: torch.device, func: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """The mode sees the ops that the kernel of `func` calls, and not `func` itself."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    with mode:
        return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


# Tensors


def is_wrapper(kind: type) -> bool:
    """Whether it is a subclass that runs its ops itself, as DTensor does."""
    default: Any = Tensor.__torch_dispatch__
    return getattr(kind, "__torch_dispatch__", default) is not default


def is_fake(kind: type) -> bool:
    return kind.__module__.startswith("torch._subclasses")


def inner_tensors(tensor: Any) -> list[Tensor]:
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def stored_values(tensor: Tensor) -> Tensor | None:
    """The plain tensor that holds a tensor's numbers. None if nothing does."""
    if is_wrapper(type(tensor)):
        parts = [part for part in inner_tensors(tensor) if part.dtype == tensor.dtype]
        return stored_values(parts[0]) if parts else None
    # Double backward makes tensors of zeros that have no memory behind them.
    if tensor.is_meta or tensor._is_zerotensor() or torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.is_nested or tensor.layout != torch.strided:
        if tensor.is_mkldnn:
            return tensor.to_dense()
        return tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()
    # FSDP frees the memory of a weight, and keeps the tensor.
    has_memory = storage_id(tensor) and (tensor.untyped_storage().nbytes() or not tensor.numel())
    return tensor if has_memory else None


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The indices and the values of a sparse tensor, as they are stored."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def storage_id(tensor: Tensor) -> int:
    """The id of a tensor's storage, or zero if it has no memory of its own."""
    has_memory = torch._C._has_storage(tensor) and not tensor.is_meta
    is_plain = has_memory and not tensor._is_zerotensor() and not is_wrapper(type(tensor))
    return torch._C._storage_id(tensor) if is_plain else 0  # type: ignore[attr-defined]


def id_of(storage_or_generator: Any) -> int:
    return int(storage_or_generator._cdata)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def overlaps_itself(tensor: Tensor) -> bool:
    return torch._debug_has_internal_overlap(tensor) == 1


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def hooks_of(tensor: Tensor) -> list[dict[Any, Any] | None]:
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def leaf_like(original: Tensor, data: Tensor) -> Tensor:
    """A new leaf with the class, the attributes and the gradient hooks of `original`."""
    leaf = Tensor._make_subclass(type(original), data, original.requires_grad)
    vars(leaf).update(vars(original))
    if original.is_leaf and original._backward_hooks:
        for hook in original._backward_hooks.values():
            leaf.register_hook(hook)
    return leaf


# Autograd


def intercepting_backward(replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Every backward pass goes through here. A function mode would see it too, but makes
    torch.compile recompile, and switches off the fast path of attention."""
    return guards.patched(torch.autograd, "_engine_run_backward", replacement, never_compiled)


@contextmanager
def own_backward() -> Iterator[None]:
    """In mixed precision, Lightning Fabric 2 refuses a backward pass that it has not started."""
    fabric: Any = sys.modules.get("lightning.fabric.wrappers", SimpleNamespace())
    before, fabric._in_fabric_backward = getattr(fabric, "_in_fabric_backward", False), True
    try:
        yield
    finally:
        fabric._in_fabric_backward = before


def is_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def last_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


def number_of(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def custom_function_of(node: Any) -> type | None:
    return getattr(node, "_forward_cls", None)


def wraps_a_node(node: Any) -> bool:
    """After an op in place on a view, the graph has such a node, which hides that of the op."""
    return isinstance(node, torch._C._functions.CopySlices)  # type: ignore[attr-defined]


@contextmanager
def intercepting_functions(replacement: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `replacement` gets the node, ``forward`` and the inputs of each ``apply``.

    ``apply`` itself cannot be patched: users keep it under names of their own, and from 2.14 it is
    built in. But it makes a node, and then looks ``forward`` up, which the metaclass can answer.
    """
    metaclass: Any = torch.autograd.function.FunctionMeta
    node_class: Any = torch.autograd.function.BackwardCFunction
    thread = threading.get_ident()
    new_node: dict[int, Any] = {}

    def note_node(node: Any) -> None:
        if threading.get_ident() == thread:
            new_node[thread] = node

    def look_up(function: type, name: str) -> Any:
        found = type.__getattribute__(function, name)
        node = new_node.pop(threading.get_ident(), None) if name == "forward" else None
        return found if node is None else partial(intercept, node, found)

    def intercept(node: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # With `setup_context`, forward does not get the node.
        if args and args[0] is node:
            forward, args = partial(forward, node), args[1:]
        return replacement(node, forward, args, kwargs)

    node_class.__init__, metaclass.__getattribute__ = note_node, look_up
    try:
        yield
    finally:
        del node_class.__init__, metaclass.__getattribute__


def apply_of(function: type) -> Callable[..., Any]:
    """Takes the inputs that ``forward`` gets. A subclass's own ``apply`` may take others."""
    op = library_op_of(function)
    if op is None:
        return vars(torch.autograd.Function)["apply"].__get__(None, function)  # type: ignore[no-any-return]

    def call_op(*inputs: Any) -> tuple[Any, ...]:
        # The inputs hold the dispatch keys of the recorded call too, which fit no later one.
        args, kwargs = op_arguments(inputs)
        return tuple(_pytree.tree_leaves(op(*args, **kwargs)))

    return call_op


def op_arguments(inputs: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """From those of its generated ``forward``, which gets each tensor of a list by itself."""
    if spec := getattr(inputs[-1], "input_spec", None):
        inputs = _pytree.tree_unflatten(inputs[:-1], spec)
    return inputs[:-1], inputs[-1].keyword_only_args


def registered_backward(function: Any) -> Any:
    """torch.library generates a Function around the backward that was registered."""
    return getattr(_generated_from(function).get("info"), "_backward_fn", None)


def library_op_of(function: Any) -> Any:
    return _generated_from(function).get("op")


def _generated_from(function: Any) -> Mapping[str, Any]:
    if not function.__name__.startswith("GeneratedBackwardFor_"):
        return {}
    backward = function.backward
    if "supports_tensorlist" in backward.__qualname__:
        backward = inspect.getclosurevars(backward).nonlocals["orig_backward"]
    return inspect.getclosurevars(backward).nonlocals


# Random generators


class PendingSeeds:
    """The seeds and states that ``torch.cuda`` or ``torch.xpu`` will set when it is first used."""

    def __init__(self, module: Any) -> None:
        self._module, self._queue = module, list(module._queued_calls)
        self._tracker = copy.copy(module._lazy_seed_tracker)

    def queue_again(self) -> None:
        self._module._queued_calls[:] = [
            call for call in self._module._queued_calls if call in self._queue or not _seeds(call)
        ]
        vars(self._module._lazy_seed_tracker).update(vars(self._tracker))

    def apply(self) -> None:
        for function, _ in filter(_seeds, [*self._queue, *self._tracker.get_calls()]):
            function()


def _seeds(call: tuple[Callable[[], None], list[str]] | None) -> bool:
    return call is not None and str(call[0].__module__).endswith(".random")


# Optimizers and loss scalers


class SharedHooks:
    """Within the block, sees every backward pass and optimizer step. Threads may overlap in it."""

    # The public function takes a new key each time, for which torch.compile compiles anew.
    _KEY = -1

    def __init__(
        self, around_backward: Callable[..., Any], before_step: Callable[..., Any]
    ) -> None:
        self._around_backward, self._before_step = never_compiled(around_backward), before_step
        self._lock, self._users = threading.Lock(), 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                autograd: Any = torch.autograd
                engine = autograd._engine_run_backward
                autograd._engine_run_backward = partial(self._around_backward, engine)
                self._undo.callback(setattr, autograd, "_engine_run_backward", engine)
                hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
                hooks[self._KEY] = self._before_step
                self._undo.callback(hooks.pop, self._KEY)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def around_steps(before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    """Sees each optimizer's step. The key is fixed, as that of `SharedHooks` is."""
    module, key = sys.modules["torch.optim.optimizer"], -2
    module._global_optimizer_pre_hooks[key] = never_traced(lambda *args: before(*args))
    module._global_optimizer_post_hooks[key] = never_traced(lambda *args: after(*args))
    try:
        yield
    finally:
        del module._global_optimizer_pre_hooks[key], module._global_optimizer_post_hooks[key]


def scaler_state(scaler: Any) -> list[Tensor]:
    """The scale and the steps since it last changed, or nothing before its first use."""
    return [] if scaler._scale is None else [scaler._scale, scaler._growth_tracker]


def first_scale(scaler: Any) -> float:
    return float(scaler._init_scale)


def own_buffers(module: torch.nn.Module) -> Iterable[Tensor | None]:
    """A module's own buffers, ten times as fast as ``buffers(recurse=False)``."""
    return module._buffers.values()


def norms(tensors: list[Tensor], order: float, dtype: Any = None) -> Sequence[Tensor]:
    """The norm of each tensor, in one call, and for one dtype on a GPU in one kernel."""
    return torch._foreach_norm(tensors, order, dtype)


# Ranks


def default_store() -> Any:
    """The key-value store by which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_joining(model: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether it is under ``Join``, where a rank that is out of data mimics the others."""
    return bool(model._join_config.enable)


COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
# The namespace of the ops that copy shards into and out of the buffers of FSDP2's collectives.
FSDP_COPIES = "fsdp"


def group_of(arguments: Sequence[Any]) -> Any:
    """The process group among a collective's arguments, or None."""
    for argument in reversed(arguments):
        if isinstance(argument, torch.distributed.ProcessGroup):
            return argument
        if _is_boxed(argument, "ProcessGroup"):
            return torch.distributed.ProcessGroup.unbox(argument)
    names = [argument for argument in arguments if isinstance(argument, str)]
    c10d: Any = torch.distributed.distributed_c10d
    return c10d._resolve_process_group(names[-1]) if names else None


def wait_for(result: Any) -> None:
    """Blocks until a collective has written its results."""
    for part in result if isinstance(result, list | tuple) else [result]:
        if _is_boxed(part, "Work"):
            torch.distributed.Work.unbox(part).wait()
        elif isinstance(part, Tensor):
            torch.ops._c10d_functional.wait_tensor(part)


def _is_boxed(item: Any, name: str) -> bool:
    return isinstance(item, torch.ScriptObject) and item._type().name() == name  # type: ignore[attr-defined]
