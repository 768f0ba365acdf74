"""A watched step in PyTorch.

The loss and the gradients are tested just before the optimizer writes, so the weights need no copy.
The new weights and the rest of the state are tested when the step ends. Each test waits for the
device once.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from edgewise._backends.torch import arrays, compat
from edgewise._backends.torch.generators import random_state, set_random_state
from edgewise._checks.watch.in_torch import gate, replays
from edgewise._checks.watch.in_torch.copies import Copies, CopyHistory
from edgewise._checks.watch.in_torch.gradients import Gradients
from edgewise._checks.watch.in_torch.optimizers import (
    denominators_of,
    gradients_of,
    state_tensors_of,
    weights_of,
)
from edgewise._checks.watch.in_torch.replays import Position, scalars_among
from edgewise._checks.watch.in_torch.scaling import Skips
from edgewise._checks.watch.in_torch.state import TorchState
from edgewise._checks.watch.in_torch.totals import Reader
from edgewise._checks.watch.in_torch.weights import Weights
from edgewise._checks.watch.outcome import Outcome
from edgewise._checks.watch.steps import Health, Roots, Stop, WatchedStep, Watcher
from edgewise._core.call import Call
from edgewise._core.location import current_stack

# The square of a larger gradient, which Adam keeps, is close to overflowing in float32.
_HUGE_GRADIENT = 1e18


class TorchWatcher(Watcher):
    arrays = arrays
    state_class = TorchState

    def __init__(self) -> None:
        super().__init__()
        self.copy_history, self.skips = CopyHistory(), Skips()
        self.has_seen_update = False

    def begin(self, fn: Any, roots: Roots, left_out: Iterable[Any] = ()) -> "TorchStep":
        self.begun += 1
        return TorchStep(self, fn, roots, left_out)


new_watcher = TorchWatcher


class TorchStep(WatchedStep):
    watcher: TorchWatcher

    def __init__(
        self, watcher: TorchWatcher, fn: Any, roots: Roots, left_out: Iterable[Any]
    ) -> None:
        super().__init__(watcher, fn, roots, left_out)
        state = self.state
        state.add_generator(random_state, set_random_state)
        self._optimizers = state.instances_of(Optimizer)
        self._all_scalers = [x for x in state.instances_of(torch.amp.GradScaler) if x.is_enabled()]
        self._was_skipped = False

        modules = state.instances_of(nn.Module)
        self._copies, self._leaves_taken = Copies(watcher.copy_history, watcher.begun), 0
        self._copies.buffers.update(id(x) for module in modules for x in compat.own_buffers(module))
        for scripted in filter(compat.is_scripted, modules):
            state.leaves += [*scripted.parameters(), *scripted.buffers()]
            self._copies.buffers.update(map(id, scripted.buffers()))
        self._scaler_tensors = {id(x) for each in self._scalers for x in compat.scaler_state(each)}
        self._copies.buffers |= self._scaler_tensors
        self._save_new_leaves()
        self._weights = Weights(self._copies)
        self._gradients = Gradients(self._weights.trained)
        self._reader = Reader.of(modules, self._weights.trained)

        # An optimizer that is in reach may go unused.
        is_idle = watcher.begun > 1 and not watcher.has_seen_update and not self._scalers
        self._is_by_hand = is_idle or not self._optimizers
        # A trainer has a replay of its own, which makes no update.
        self._is_plain_call = False
        self._position, self._stopped_at = Position(), Position()
        # The losses since the last test, and whether any backward pass has run since then.
        self._losses: list[Tensor] = []
        self._has_untested_gradients = False
        self._used: replays.Used = {}
        self._has_passed_a_gate = self._has_noted_batch = False

    @property
    def _scalers(self) -> list[Any]:
        """The scalers that have scaled a loss so far. Any other may just be in reach."""
        return [scaler for scaler in self._all_scalers if compat.scaler_state(scaler)]

    @property
    def has_scaler(self) -> bool:
        # Restoring a first step takes the scale away again.
        return bool(self._all_scalers)

    def add(self, roots: Roots) -> None:
        """Saves more, such as the next batch of an accumulation."""
        self.state.add_roots(roots)
        self._save_new_leaves()

    def _save_new_leaves(self) -> None:
        leaves = self.state.leaves
        new, self._leaves_taken = leaves[self._leaves_taken :], len(leaves)
        for generator in (item for item in new if type(item) is torch.Generator):
            self.state.add_generator(generator.get_state, generator.set_state)
        optimizer_state = set(map(id, state_tensors_of(self._optimizers)))
        self._copies.add(x for x in new if isinstance(x, Tensor) and id(x) not in optimizer_state)

    def _copy_everything(self) -> None:
        """Copies all state, for a step that looks bad but is let through to its end."""
        if not self.updates:
            self._copies.copy_all(state_tensors_of(self._optimizers))

    # While it runs

    def run(self, call: Call) -> Any:
        self._is_plain_call = True
        return self.run_part(call)

    def run_part(self, call: Call) -> Any:
        with gate.listening(self):
            result = super().run(call)
        if self.was_stopped:
            # The step has a bare `except`.
            raise Stop
        return result

    def before_backward(self, outputs: list[Tensor]) -> None:
        if self._position != Position() or self._gradients.copy_untouched():
            return
        # With no copy of the accumulated gradients, a bad loss must not reach them. Ranks cannot
        # confer here, since another may have had the room.
        if self._reader.group is None:
            losses = self._tested_losses(scalars_among(outputs))
            if not all(map(arrays.is_finite, losses)):
                self._stopped_at = Position(backward_passes=1)
                raise Stop

    def after_backward(self, outputs: list[Tensor], returned: list[Tensor] | None) -> None:
        self._position = self._position._replace(backward_passes=self._position.backward_passes + 1)
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer, _ in self.updates[-1:]):
            # Its line search may meet a bad loss, and back out.
            return
        if returned is None:
            self.note_losses(outputs)
        else:
            self._losses += scalars_among(outputs)
        if self._position.backward_passes > 1 and not self._has_passed_a_gate:
            self._copies.note_differences()
        may_write_early = self.watcher.begun == 1 or self._copies.lacks_room
        if not self._is_by_hand and not may_write_early:
            return
        gradients = returned if returned is not None else gradients_of(self._weights.trained)
        if self._is_by_hand:
            # The update is written by hand, and may begin with the next line.
            self._gate([] if self._scalers else gradients)
        elif not self._scalers and not self._has_passed_a_gate:
            # The step may write to the weights before its optimizer does, as SAM does. It may
            # also repair its gradients, so it is not stopped yet.
            with torch.no_grad():
                if self._reader.alone().read([*self._losses, *gradients]).is_suspect:
                    self._copy_everything()

    def meet_freed_graph(self, outputs: list[Tensor]) -> None:
        """In the step itself, that is the user's error to see."""

    def note_losses(self, outputs: Iterable[Tensor]) -> None:
        self.has_tested_loss = self._has_untested_gradients = True
        self._losses += scalars_among(outputs)

    def before_update(self, optimizer: Any, is_past_scaler: bool = True) -> None:
        self._position = self._position._replace(updates=self._position.updates + 1)
        self.has_tested_loss = self.watcher.has_seen_update = True
        weights, is_known = weights_of([optimizer]), optimizer in self._optimizers
        if self._has_untested_gradients or not self._has_passed_a_gate or not is_known:
            # A fused optimizer is called in any case, and told by the scaler to do nothing.
            is_scaled = self._scalers and (not is_past_scaler or hasattr(optimizer, "found_inf"))
            # With those of other optimizers, so that none has written when a bad one is found.
            others = [] if self._scalers else [x for x in self._optimizers if x is not optimizer]
            self._gate([] if is_scaled else gradients_of([*weights, *weights_of(others)]))
        self._used |= {id(x): (x, x.grad) for x in weights if x.grad is not None}
        self.updates.append((optimizer, []))
        self.locate_update()

    def locate_update(self, *_: object) -> None:
        """Notes the stack that calls the latest optimizer. It can serve as an optimizer hook."""
        _, frames = self.updates[-1]
        frames[:] = current_stack()

    def _tested_losses(self, losses: list[Tensor]) -> list[Tensor]:
        if not self._scalers:
            return losses
        return [self.watcher.skips.without_overflow(self._scalers[0], loss) for loss in losses]

    def _take_losses(self) -> list[Tensor]:
        losses, self._losses, self._has_untested_gradients = self._losses, [], False
        return self._tested_losses(losses)

    @torch.no_grad()
    def _gate(self, gradients: list[Tensor]) -> None:
        """Stops the step if a loss or a gradient is bad. It waits for the device once."""
        is_first, self._has_passed_a_gate = not self._has_passed_a_gate, True
        losses, copies = self._take_losses(), self._copies
        tested = [*losses, *gradients]
        self.has_looked |= bool(tested)
        # Statistics that the forward pass has corrupted are judged at the end, with all state.
        written = [x.array for x in copies.possibly_written()] if is_first else []
        state = [x for x in written if x.is_floating_point() and not copies.known[id(x)].is_excused]
        reading = self._reader.read([*tested, *state], copies.comparisons() if is_first else [])
        if is_first:
            copies.learn(reading.others, is_early=True)
        if reading.is_suspect:
            flagged = _flagged(tested, reading.totals)
            if self._reader.highest(not all(map(arrays.is_finite, flagged))):
                self._stopped_at = self._position
                raise Stop
        gradient_totals = reading.totals[len(losses) : len(tested)]
        is_huge = not all(abs(x) < _HUGE_GRADIENT for x in gradient_totals)
        corrupted_state = _flagged(state, reading.totals[len(tested) :])
        if is_huge or any(map(copies.has_gone_bad, corrupted_state)):
            self._copy_everything()

    # When it ends

    @torch.no_grad()
    def finish(self, result: Any) -> Health:
        copies, weights = self._copies, self._weights
        gradients: list[Tensor] = []
        if self._has_untested_gradients and not self._scalers:
            gradients = gradients_of(weights_of(self._optimizers) or weights.trained)
        essential = [*self._take_losses(), *gradients, *self._trained_state()]

        written = [x for x in copies.possibly_written() if id(x.array) not in self._scaler_tensors]
        outcome = Outcome(self.state, arrays, self.watcher.history, written, result)
        outcome.known_state = {*copies.buffers, *map(id, copies.weights)}
        numbers = outcome.carried_numbers() if self.has_tested_loss else outcome.all_numbers()
        tensors = list(filter(arrays.is_array, numbers))
        on_host = [x for x in numbers if not arrays.is_array(x) and not arrays.is_finite(x)]
        self.has_looked |= bool(essential or numbers)

        scaler = compat.scaler_state(self._scalers[0]) if self._scalers else []
        reading = self._reader.read(
            [*map(weights.unmasked, essential), *tensors],
            [*scaler, *copies.comparisons()],
            is_suspect=bool(on_host),
        )
        copies.learn(reading.others[len(scaler) :], is_early=not self._has_passed_a_gate)
        if weights.nonfinite(_flagged(essential, reading.totals)):
            health = Health.BAD
        else:
            flagged = _flagged(tensors, reading.totals[len(essential) :])
            health = self.examine(outcome, [*copies.excuse_unchanged(flagged), *on_host])
        if reading.is_suspect:
            health = Health(self._reader.highest(health))
        if scaler:
            health = max(health, self._judge_scaler(*reading.others[: len(scaler)]))
        if health is not Health.BAD:
            weights.accept()
        return health

    def _trained_state(self) -> list[Tensor]:
        """The weights that may have been written, and the moments of the optimizers that ran."""
        known, found = self._copies.known, [weight for weight, _ in self._used.values()]
        written = set(map(id, self._copies.written()))
        # An update by hand may go through `.data`, which leaves no new version.
        is_by_hand = self._position.backward_passes and not self.updates
        trained = self._weights.trained
        found += [x for x in trained if is_by_hand or id(x) in written or known[id(x)].changes]
        found += denominators_of(optimizer for optimizer, _ in self.updates)
        return list({id(x): x for x in found}.values())

    def _judge_scaler(self, scale: float, successes: float) -> Health:
        skips = self.watcher.skips
        health = skips.judge(self._scalers[0], scale, successes)
        if health is not Health.HEALTHY:
            self.notes.append(
                f"GradScaler has skipped {skips.in_a_row} steps in a row, and a lower loss scale "
                "would not help."
            )
        self._was_skipped = skips.is_last_skipped
        return health

    # If it is bad

    def has_missed(self, item: Any) -> bool:
        if not isinstance(item, Tensor):
            # What a trainer keeps for itself, such as its logs, ends with the error.
            return self._is_plain_call and super().has_missed(item)
        # The replay of a trainer or of a scaler may make an update that the step did not.
        is_exact = self._is_plain_call and not self.has_scaler
        is_watched = id(item) in self._copies.known
        if not is_exact and (item.requires_grad or not is_watched):
            return False
        is_optimizers = any(item is x for x in state_tensors_of(self._optimizers))
        return not self._copies.has_copy(item) and not is_optimizers

    @property
    def was_stopped(self) -> bool:
        return self._stopped_at != Position()

    @property
    def has_updated(self) -> bool:
        is_gone = any(not self._copies.has_copy(weight) for weight, _ in self._used.values())
        return is_gone and not self._was_skipped

    def overwritten(self) -> list[Any]:
        lost = self._copies.written()
        if not self._was_skipped:
            lost += [weight for weight, _ in self._used.values()]
        else:
            fused = [optimizer for optimizer, _ in self.updates if optimizer.defaults.get("fused")]
            untouched = set(map(id, weights_of(fused)))
            lost = [x for x in lost if id(x) not in untouched]
        lost = [x for x in (*self.corrupted(), *lost) if not self._copies.has_copy(x)]
        return list({id(x): x for x in lost}.values())

    @torch.no_grad()
    def corrupted(self) -> list[Any]:
        written = [*self._trained_state(), *(suspect.value.new for suspect in self.suspects)]
        without_copy = [
            x
            for x in written
            if isinstance(x, Tensor) and self.state.is_old(x) and not self._copies.has_copy(x)
        ]
        return self._weights.corrupted(without_copy)

    def restore(self) -> None:
        scalers = self._scalers
        for weight, _ in self._used.values():
            if id(weight) not in self._copies.known:
                weight.grad = None
        super().restore()
        threads = self.state.threads
        for tensor, _ in self._copies.versions:
            is_data = id(tensor) in threads.edited and not tensor.requires_grad
            if is_data and threads.own_contents_of(tensor, self.state):
                self._copies.forget(tensor)
        self._copies.restore()
        torch.clear_autocast_cache()
        if self._gradients.restore() and not self.has_lost_gradients:
            self.has_lost_gradients = True
            self.notes.append(
                "The gradients that earlier calls had accumulated could not be restored, and were "
                "set to zero. The bad gradient had been added to them, and there was not enough "
                "memory for a copy."
            )
        if scalers:
            self.watcher.skips.take_back(scalers[0], self._was_skipped)

    def prepare_redo(self, redo: ExitStack) -> None:
        super().prepare_redo(redo)
        redo.callback(setattr, self.watcher, "skips", copy(self.watcher.skips))
        gradients = Gradients([*self._weights.trained, *(x for x, _ in self._used.values())])
        gradients.copy_untouched(must=True)
        redo.callback(gradients.restore)
        redo.callback(self._copies.as_they_are_now().restore)

    def note_batch(self, position: int, loss: Any) -> None:
        """In a replay of several batches, says which is the first to leave something bad."""
        with compat.without_dispatch_modes():
            left = [loss, *gradients_of(self._weights.trained)]
            if not self._has_noted_batch and not all(map(arrays.is_finite, left)):
                self._has_noted_batch = True
                self.notes.append(
                    f"The first bad micro-batch of this step is `error.arguments[{position}]`."
                )

    def repeated(self, call: Call) -> Call:
        if not self.was_stopped or not self._is_plain_call:
            return call
        return replace(call, fn=replays.Ending(self._stopped_at).around(call.fn))

    @contextmanager
    def recording_losses(self, losses: list[Any]) -> Iterator[None]:
        yield
        # Those of ``torch.func.grad`` are wrappers with no memory of their own.
        losses[:] = map(torch.func.debug_unwrap, losses)

    def stand_ins(self, corrupted: list[Any]) -> Iterator[AbstractContextManager[list[Call]]]:
        optimizers = [optimizer for optimizer, _ in self.updates]
        # An infinity may have been a large weight that overflowed.
        for keeps_large in (False, True):
            yield replays.updates_on_stand_ins(optimizers, self._used, corrupted, keeps_large)

    def at_lowest_scale(self) -> AbstractContextManager[None]:
        return replays.at_lowest_scale(self._scalers, self._weights.trained)

    def of_all_ranks(self, item: Any) -> dict[int, Any]:
        return self._reader.of_all_ranks(item)


def _flagged(tensors: Sequence[Tensor], totals: Sequence[float]) -> list[Tensor]:
    """`totals` may go on beyond `tensors`."""
    return [x for x, total in zip(tensors, totals, strict=False) if not math.isfinite(total)]
