"""A watched step in PyTorch.

The loss and the gradients are tested just before the optimizer writes, so the weights need no copy.
The new weights are tested when the step ends. Each test waits for the device once.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from edgewise._backends.torch import arrays, compat
from edgewise._backends.torch.generators import random_state, set_random_state
from edgewise._checks.watch.checkpoint import Checkpoint
from edgewise._checks.watch.in_torch import gate, replays
from edgewise._checks.watch.in_torch.copies import Copies, Gradients, Memory
from edgewise._checks.watch.in_torch.optimizers import gradients_of, states_of, weights_of
from edgewise._checks.watch.in_torch.totals import Reader, totals
from edgewise._checks.watch.steps import Finding, Roots, Sentry, Step, Stop, without
from edgewise._core.call import Call
from edgewise._core.location import Frame, live_frames

# After this many skipped steps in a row, a step is tried at the lowest scale.
_PATIENCE = 8
# Above this, the scale alone can make a loss infinite in float32.
_HUGE_SCALE = 2.0**64
# How many calls that only add up gradients are kept, to add them up again without a bad one.
_LONGEST_ACCUMULATION = 256


class TorchSentry(Sentry):
    arrays = arrays

    def __init__(self) -> None:
        super().__init__()
        self.memory = Memory()
        self.scale: float | None = None
        self.skips = 0
        self.has_seen_update = False
        # The calls since the gradients were last clear, or None if they are too many.
        self.accumulated: list[tuple[TorchStep, Call]] | None = []
        self.gradients_left = Gradients([])

    def is_leaf(self, kind: type) -> bool:
        return issubclass(kind, Tensor | torch.Generator)

    def is_read_whole(self, kind: type) -> bool:
        return issubclass(kind, nn.Module | Optimizer)

    def holds_weights(self, container: Any, first: Any) -> bool:
        is_trained = isinstance(first, Tensor) and first.requires_grad and first.is_leaf
        return is_trained or isinstance(first, nn.Module | nn.Parameter)

    def begin(self, roots: Roots, left_out: Iterable[Any] = ()) -> "TorchStep":
        return TorchStep(self, roots, left_out)


class TorchStep(Step):
    sentry: TorchSentry

    def __init__(self, sentry: TorchSentry, roots: Roots, left_out: Iterable[Any]) -> None:
        super().__init__(sentry, roots, left_out)
        found = self.checkpoint.instances_of
        self._optimizers = found(Optimizer)
        self._scalers = [scaler for scaler in found(torch.amp.GradScaler) if scaler.is_enabled()]
        self.has_scaler = bool(self._scalers)
        self.checkpoint.add_generator((random_state, set_random_state))
        self._copies, self._taken = Copies(sentry.memory, sentry.begun), 0
        modules = found(nn.Module)
        buffers = {id(x) for module in modules for x in compat.own_buffers(module)}
        for scripted in filter(compat.is_scripted, modules):
            self.checkpoint.leaves += [*scripted.parameters(), *scripted.buffers()]
            buffers.update(map(id, scripted.buffers()))
        buffers.update(id(x) for scaler in self._scalers for x in compat.scaler_state(scaler))
        self._save_tensors(
            buffers, {id(x) for s in states_of(self._optimizers) for x in s.values()}
        )
        self._note_first_totals()
        self._trained = [weight for weight in self._copies.weights if weight.requires_grad]
        self._gradients = Gradients(self._trained)
        if sentry.gradients_left.touched():
            sentry.accumulated = []
        self._earlier = sentry.accumulated
        # An optimizer that is in reach may go unused.
        is_idle = sentry.begun > 1 and not sentry.has_seen_update and not self._scalers
        self._is_by_hand = is_idle or not self._optimizers
        # Only their sums show whether weights were written through `.data`.
        self._sums = [] if sentry.has_seen_update else self._sums_now()
        self._is_written = False
        self._call: Call | None = None
        self._losses: list[Tensor] = []
        self._scaler_state: list[float] = []
        self._used: replays.Used = {}
        self._has_backward = self._is_untested = self._is_skipped = self._has_learned = False
        self._has_noted_batch = False
        self._gates, self._stopped_at = 0, 0
        self._reader = Reader.of(modules, self._trained)

    def add(self, roots: Roots) -> None:
        """Saves more, such as the next batch of an accumulation."""
        self.checkpoint.add(roots)
        self._save_tensors(set(), set())

    def _save_tensors(self, buffers: set[int], optimizer_state: set[int]) -> None:
        new, self._taken = self.checkpoint.leaves[self._taken :], len(self.checkpoint.leaves)
        tensors = {id(item): item for item in new if type(item) is not torch.Generator}
        for generator in (item for item in new if id(item) not in tensors):
            self.checkpoint.add_generator((generator.get_state, generator.set_state))
        self._copies.add(tensors.values(), buffers, optimizer_state)

    @torch.no_grad()
    def _note_first_totals(self) -> None:
        """They are read only if a weight is not finite, to tell whether it was so before."""
        for weight, version in self._copies.versions:
            known = self._copies.known[id(weight)]
            if known.version != version and weight.requires_grad and weight.is_leaf:
                values = compat.stored_values(weight)
                if values is not None and values.is_floating_point() and values.numel():
                    # Minus infinity for a mask, and NaN for whatever else is not finite.
                    least, most = values.aminmax()
                    known.total = least + 0 * most.clamp(min=0)

    @torch.no_grad()
    def _sums_now(self) -> list[Tensor]:
        return totals(map(self._unmasked, self._trained))

    # While it runs

    def run(self, call: Call) -> Any:
        self._call = call
        return self.run_part(call)

    def run_part(self, call: Call) -> Any:
        with gate.listening(self):
            result = super().run(call)
        if self._stopped_at:
            # The step has a bare `except`.
            raise Stop
        return result

    def after_backward(self, outputs: list[Tensor], returned: list[Tensor] | None) -> None:
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer, _ in self.updates[-1:]):
            # Its line search may meet a bad loss, and back out.
            return
        if returned is None:
            self.note_losses(outputs)
        if self._is_by_hand:
            # The update is written by hand, and may begin with the next line.
            self._gate(returned if returned is not None else gradients_of(self._trained), True)

    def meet_freed_graph(self, outputs: list[Tensor]) -> None:
        """In the step itself, that is the user's error to see."""

    def note_losses(self, outputs: Iterable[Tensor]) -> None:
        self._has_backward = self._is_untested = True
        self._losses += [x.detach() for x in outputs if x.numel() == 1]

    def before_update(self, optimizer: Any, is_past_scaler: bool = True) -> None:
        weights, self.sentry.has_seen_update = weights_of([optimizer]), True
        if self._is_untested or not self._gates or optimizer not in self._optimizers:
            # A fused optimizer is called in any case, and told by the scaler to do nothing.
            is_scaled = not is_past_scaler or hasattr(optimizer, "found_inf")
            # With those of other optimizers, so that none has written when a bad one is found.
            others = [] if self._scalers else [x for x in self._optimizers if x is not optimizer]
            self._gate(gradients_of([*weights, *weights_of(others)]), is_scaled)
        else:
            self._gates += 1
        self._used |= {id(x): (x, x.grad) for x in weights if x.grad is not None}
        self.updates.append((optimizer, []))
        self.locate_update()

    def locate_update(self, *_: object) -> None:
        """Notes the stack as that which calls the last optimizer. It can be that one's hook."""
        self.updates[-1][1][:] = [Frame(frame.f_code, frame.f_lasti) for frame in live_frames()]

    def _gate(self, gradients: list[Tensor], is_scaled: bool) -> None:
        self._gates += 1
        if self._is_bad([] if is_scaled and self._scalers else gradients):
            self._stopped_at = self._gates
            raise Stop

    @torch.no_grad()
    def _is_bad(self, gradients: list[Tensor], weights: Sequence[Tensor] = ()) -> bool:
        """The one synchronisation. It also tests the losses since the last, and reads the scale."""
        losses, self._losses, self._is_untested = self._losses, [], False
        if self._scalers:
            is_huge = (self.sentry.scale or compat.first_scale(self._scalers[0])) > _HUGE_SCALE
            losses = [without({-1, 1}, x) if is_huge or x.element_size() < 4 else x for x in losses]
        self.has_looked |= bool(losses or gradients or weights)
        scaler = compat.scaler_state(self._scalers[0]) if self._scalers else []
        comparisons = [] if self._has_learned else self._copies.comparisons()
        tensors = [*losses, *gradients, *map(self._unmasked, weights)]
        now = self._sums_now() if weights and self._sums and not self.updates else []
        moved = [before.ne(after) for before, after in zip(self._sums, now, strict=False)]
        is_suspect, *values = self._reader.read(tensors, [*scaler, *moved, *comparisons])
        self._scaler_state, values = values[: len(scaler)], values[len(scaler) :]
        self._is_written, values = any(values[: len(moved)]), values[len(moved) :]
        if not self._has_learned:
            self._has_learned = True
            self._copies.learn(values)
        if not is_suspect:
            return False
        self._find_masks(weights)
        tensors = [*losses, *gradients, *map(self._unmasked, weights)]
        return bool(self._reader.highest(not all(map(arrays.is_finite, tensors))))

    # When it ends

    @torch.no_grad()
    def finish(self, result: Any) -> Finding:
        written = self._copies.written()
        if self._has_backward or self.updates:
            is_pending = self._is_untested and not self._scalers
            owned = (weights_of(self._optimizers) or self._trained) if is_pending else []
            is_bad = self._is_bad(gradients_of(owned), self._new_weights(written))
            finding = max(self._judge_scaler(), Finding.BAD if is_bad else Finding.SOUND)
        else:
            finding = self._judge_without_backward(result, written)
        if finding is not Finding.BAD:
            for weight in self._trained:
                self._copies.known[id(weight)].version = compat.version_of(weight)
            self._remember_accumulation(written)
        return finding

    def _new_weights(self, written: list[Tensor]) -> list[Tensor]:
        weights = set(map(id, self._copies.weights))
        found = [x for x in written if id(x) in weights]
        found += [weight for weight, _ in self._used.values()]
        # A write through `.data` leaves no new version.
        found += self._trained if not self.updates else []
        return list({id(x): x for x in found}.values())

    def _unmasked(self, weight: Tensor) -> Tensor:
        known = self._copies.known.get(id(weight))
        return without({-1}, weight) if known and known.is_masked else weight

    def _total_before(self, weight: Tensor) -> float:
        known = self._copies.known.get(id(weight))
        return known.total.item() if known and known.total is not None else 0.0

    def _find_masks(self, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            if self._total_before(weight) == -math.inf:
                self._copies.known[id(weight)].is_masked = True

    def _judge_scaler(self) -> Finding:
        if not self._scaler_state:
            return Finding.SOUND
        sentry, (scale, successes) = self.sentry, self._scaler_state
        before = compat.first_scale(self._scalers[0]) if sentry.scale is None else sentry.scale
        sentry.scale, self._is_skipped = scale, scale < before or not scale
        if not self._is_skipped:
            sentry.skips = 0 if successes or scale > before else sentry.skips
            return Finding.SOUND
        sentry.skips += 1
        if sentry.skips < _PATIENCE:
            return Finding.SOUND
        self.notes.append(
            f"GradScaler has skipped {sentry.skips} steps in a row, and no lower scale would help."
        )
        if scale < replays.LOWEST_SCALE:
            return Finding.BAD
        return Finding.SOUND if sentry.skips % _PATIENCE else Finding.SKIPS

    def _remember_accumulation(self, written: list[Tensor]) -> None:
        sentry, earlier = self.sentry, self._earlier
        is_written = self._is_written or any(x.requires_grad for x in written)
        is_update = self.updates or self._is_skipped or is_written
        if is_update or self._call is None or not self._has_backward:
            sentry.accumulated, sentry.gradients_left = [], Gradients([])
            return
        if not any(is_in_place for _, is_in_place in self._gradients.touched()):
            earlier = []
        is_kept = earlier is not None and len(earlier) < _LONGEST_ACCUMULATION
        is_kept &= not self.checkpoint.has_iterator
        sentry.accumulated = [*(earlier or []), (self, self._call)] if is_kept else None
        sentry.gradients_left, self._earlier = Gradients(self._trained), []

    def _judge_without_backward(self, result: Any, written: list[Tensor]) -> Finding:
        """As for a step of ``torch.func``, whose new weights are among its results."""
        if not self._has_learned:
            self._is_bad([])
        after = Checkpoint(self.sentry)
        after.add([], [result])
        returned = [*after.leaves, *self.floats_in([result], after)]
        after.add(self.roots)
        stored = [x for x in after.leaves if id(x) not in self.checkpoint.seen]
        items = {id(x): x for x in (*returned, *stored, *written)}
        return Finding(self._reader.highest(self.judge_results(list(items.values()))))

    def are_finite(self, items: Sequence[Any]) -> bool:
        tensors = list(filter(arrays.is_array, items))
        numbers = [item for item in items if not arrays.is_array(item)]
        is_bad = bool(tensors) and bool(Reader(tensors[0].device).read(tensors)[0])
        return not is_bad and all(map(arrays.is_finite, numbers))

    # If it is bad

    def inputs(self) -> Iterable[Any]:
        return self._copies.before()

    def overwritten(self) -> list[Any]:
        lost = [x for x in self._copies.written() if not self._copies.has_copy(x)]
        if not self._is_skipped:
            lost += [weight for weight, _ in self._used.values()]
        else:
            fused = [optimizer for optimizer, _ in self.updates if optimizer.defaults.get("fused")]
            untouched = set(map(id, weights_of(fused)))
            lost = [x for x in lost if id(x) not in untouched]
        return list({id(x): x for x in (*self.spoilt(), *lost)}.values())

    @torch.no_grad()
    def spoilt(self) -> list[Any]:
        was_finite = [
            weight
            for weight in self._new_weights(self._copies.written())
            if self._total_before(weight) < math.inf and not self._copies.has_copy(weight)
        ]
        self._find_masks(was_finite)
        return [weight for weight in was_finite if not arrays.is_finite(self._unmasked(weight))]

    def restore(self) -> None:
        for weight, _ in self._used.values():
            if id(weight) not in self._copies.known:
                weight.grad = None
        was_adding = any(is_in_place for _, is_in_place in self._gradients.touched())
        if was_adding and self._earlier is None:
            self.notes.append(
                "The gradients that earlier calls had added up were cleared, and not put back, "
                "since those calls were too many or drew from an iterator."
            )
        if self._gradients.clear_touched() and self._earlier and not self.updates:
            # A copy of the sum would be as large as the weights, so it is added up again.
            for weight in self._trained:
                weight.grad = None
            for step, call in self._earlier:
                step._restore_state()  # noqa: SLF001
                call.fn(*call.args, **call.kwargs)
        self._restore_state()
        self._gradients = Gradients(self._trained)
        self.sentry.gradients_left = self._gradients if self._earlier else Gradients([])
        if self._scalers:
            self.sentry.skips -= self._is_skipped
            self.sentry.scale = self._scalers[0].get_scale()

    def _restore_state(self) -> None:
        self.checkpoint.restore()
        self._copies.restore()
        torch.clear_autocast_cache()

    def note_batch(self, position: int, loss: Any) -> None:
        """In a replay of several batches, says which is the first to leave something bad."""
        with compat.without_dispatch_modes():
            left = [loss, *gradients_of(self._trained)]
            if not self._has_noted_batch and not all(map(arrays.is_finite, left)):
                self._has_noted_batch = True
                self.notes.append(
                    f"Of the step's batches, the first bad one is arguments[{position}]."
                )

    def repeated(self, call: Call) -> Call:
        if not self._stopped_at or self._call is None:
            return call
        ending = replays.Ending(self._stopped_at, self._is_by_hand)
        return replace(call, fn=ending.around(call.fn))

    def stand_ins(self, spoilt: list[Any]) -> Iterator[AbstractContextManager[list[Call]]]:
        optimizers = [optimizer for optimizer, _ in self.updates]
        # An infinity may have been a large weight that overflowed.
        for large in (1.0, None):
            yield replays.updates_on_stand_ins(optimizers, self._used, spoilt, large)

    def at_lowest_scale(self) -> AbstractContextManager[None]:
        return replays.at_lowest_scale(self._scalers, self._trained)

    def of_all_ranks(self, item: Any) -> dict[int, Any]:
        return self._reader.of_all_ranks(item)


sentry = TorchSentry
