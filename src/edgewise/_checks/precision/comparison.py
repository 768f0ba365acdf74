"""Runs a call as it is and in float64, and searches only if a result is further off than usual."""

import math
from dataclasses import replace

import numpy as np

from edgewise._checks.precision.lineage import Census
from edgewise._checks.precision.report import Culprit, LineError, PrecisionReport, listed
from edgewise._checks.precision.results import Measured, Result, judged, kept_for_later, measure
from edgewise._checks.precision.search import MOST_CULPRITS, Search
from edgewise._checks.precision.vectors import Flat, copied
from edgewise._core.backend import Backend
from edgewise._core.call import Call
from edgewise._core.dtypes import TF32
from edgewise._core.gpu import NoFloat64
from edgewise._core.loss import Grad
from edgewise._core.memory import require_float64, require_room_for_results
from edgewise._core.report import Unchecked, could_not_follow
from edgewise._core.running import footprint_of, run_call
from edgewise._core.undo.journal import WouldCommunicate


class Comparison:
    def __init__(self, backend: Backend, call: Call, grad: Grad) -> None:
        self.backend, self.journal, self.grad = backend, backend.Journal(call), grad
        self.unchecked: list[Unchecked] = []
        self.notes: list[str] = []
        # Of each output that is stored in some object: whether it is a float, as a timer's is.
        self._state: dict[str, bool] = {}
        self._unchanged: dict[str, Flat] = {}

    def plain_run(self) -> dict[str, Flat]:
        journal, devices = self.journal, self.backend.devices
        with journal.undoing():
            outputs = run_call(self.backend, journal, self.grad)
            self.unchecked += outputs.unchecked
            for name, (item, role, _) in outputs.named.items():
                if role == "state":
                    self._state[name] = isinstance(item, float)
            flats = {name: self.backend.arrays.flat(x.item) for name, x in outputs.named.items()}
            if journal.runs == 1:
                device = next(filter(None, map(devices.accelerator_of, flats.values())), None)
                free = devices.free_bytes(device) if device else None
                require_room_for_results(sum(map(len, flats.values())), free)
            return {name: copied(flat) for name, flat in flats.items()}

    def report(self, plain: dict[str, Flat], by_line: bool) -> PrecisionReport:
        """`plain` is emptied, so that the search does not hold it."""
        journal, results = self.journal, list[Result]()
        culprits, lines = list[Culprit](), list[LineError]()
        try:
            if journal.on_any_rank(journal.has_skipped_step):
                self._leave(["fn"], "GradScaler skipped this step. Check one that it takes")
            else:
                footprint = footprint_of(self.backend, journal, self.grad)
                require_float64(self.backend.name, footprint, with_rounding=False)
                census, results = self._compare(plain)
                # Ranks would need different numbers of runs, so each goes on by itself.
                with journal.alone():
                    if by_line or _spoiled(results) or _spoiled_without_tf32(results):
                        require_float64(self.backend.name, footprint, with_rounding=True)
                        if journal.communicates:
                            census, results = self._compare(self.plain_run())
                    results = self._repeatable(results)
                    search = Search(self.backend, journal, self.grad, census)
                    culprits = self._culprits(search, results)
                    lines += search.by_line(results) if by_line else ()
        except (WouldCommunicate, NoFloat64) as error:
            self.unchecked += error.unchecked
        except Exception as error:
            # fn has run by itself, so this is no fault of its own.
            if not journal.came_from_run(error):
                raise
            self._leave(["fn"], could_not_follow(error))
        deviations = sorted((result.deviation() for result in results), key=lambda d: -d.error)
        return PrecisionReport(
            deviations[0].error if deviations else math.nan,
            *(tuple(culprits), tuple(deviations), tuple(lines)),
            tuple(dict.fromkeys(self.unchecked)),
            (*journal.notes, *dict.fromkeys(self.notes)),
        )

    def _leave(self, names: list[str], reason: str) -> None:
        self.unchecked += [Unchecked(listed(names), reason)] if names else []

    def _note(self, names: list[str], text: str) -> None:
        self.notes += [text.format(listed(names))] if names else []

    def _compare(self, plain: dict[str, Flat]) -> tuple[Census, list[Result]]:
        journal, arrays, census = self.journal, self.backend.arrays, Census(self.backend)
        with journal.undoing():
            outputs = self.backend.run_in_float64(journal, self.grad, census)
            wide = kept_for_later(outputs, census, arrays)
            self.unchecked += outputs.unchecked
            from_numpy = [
                name
                for name, (item, role, _) in outputs.named.items()
                if role == "result" and isinstance(item, np.ndarray | np.generic)
            ]
            del outputs
        self._note(from_numpy, "What NumPy does to {} was not run in float64.")
        for name, (output, lineage) in wide.items():
            # A Ref whose every update was rounded away is as it was.
            if name not in plain and output.role == "state" and lineage.origins:
                plain[name] = self._unchanged[name] = arrays.flat(lineage.origins[0])
        lone = sorted(plain.keys() ^ wide.keys())
        # A jit returns a new array for one that it passes through, and a run op by op does not.
        rebound = [name for name in lone if name in plain and name in self._state]
        self._note(rebound, "Left out, since the run in float64 does not change it: {}.")
        reason = "only one of the plain run and the run in float64 has it"
        self._leave([name for name in lone if name not in rebound], reason)
        parts: list[Measured] = []
        with np.errstate(all="ignore"):
            for name in [name for name in wide if name in plain]:
                output, lineage = wide.pop(name)
                parts.append(measure(journal, arrays, name, output, plain.pop(name), lineage))
        census.forget_arrays()
        reason = "it has a NaN in float64 too. find_nonfinite tells where that is born"
        self._leave([part.name for part in parts if part.has_nan], reason)
        results = judged([part for part in parts if not part.has_nan])
        self._note(
            [part.name for part in parts if part.stays],
            "Rounding keeps {} at the value of an input. If that is an update, pass the array and "
            "return it within a dict, and it is judged by how far it moves.",
        )

        kept = {part.name for result in results for part in result.parts}
        zeros = [part.name for part in parts if part.is_noise and part.name not in kept]
        if results:
            self._note(zeros, "Left out, since in float64 nothing but zeros is left of it: {}.")
        else:
            self._leave(zeros, "it is zero in float64, so no error is relative to it")
        if not parts and not self.unchecked:
            self._leave(["fn"], "it returns and changes no numbers. Return what it computes")
        if census.has_float64 and not census.counts:
            self.notes.append("fn computes in float64 already, and what that loses is not seen.")
        return census, results

    def _repeatable(self, results: list[Result]) -> list[Result]:
        """Rounding is blamed only for what two plain runs agree on."""
        if not (spoiled := _spoiled(results)):
            return results
        again, varying = self._unchanged | self.plain_run(), []
        with np.errstate(all="ignore"):
            for result in spoiled:
                if not all(part.is_repeated_in(again) for part in result.parts):
                    varying.append(result)
        timers = [result.name for result in varying if self._state.get(result.name)]
        self._note(timers, "Left out, since it changes as a timer does: {}.")
        reason = f"it differs from run to run. {self.journal.gpu.why_runs_differ}"
        self._leave([result.name for result in varying if result.name not in timers], reason)
        return [result for result in results if result not in varying]

    def _culprits(self, search: Search, results: list[Result]) -> list[Culprit]:
        if spoiled := _spoiled(results):
            search.run(spoiled)
        if strict := _spoiled_without_tf32([r for r in results if r not in search.explained]):
            search.run_without_tf32(strict)
        if names := [result.name for result in search.due_to_tf32]:
            about_tf32 = self.journal.gpu.about_tf32
            self.notes.append(f"The error of {listed(names)} comes from TF32. {about_tf32}")
        left = [result for result in spoiled if result not in search.explained]
        broken = [result for result in left if math.isinf(result.error)]
        self._leave(
            [result.name for result in broken],
            "in float64 it is finite or has another shape, and no one line causes that. "
            "find_nonfinite tells where a NaN or an infinity is born",
        )
        self._leave(
            [result.name for result in search.not_repeated if result not in broken],
            "it is far less off when fn runs op by op. Compiled code, or dropout directly after "
            "fused attention, may draw other random numbers than that run. Switch dropout off, "
            "and check again"
            if search.census.has_draws and self.backend.compiler_changes_draws
            else "it is far less off when fn runs op by op. The digits are lost in compiled code, "
            "inside a fused kernel, or in code that edgewise cannot follow",
        )
        self._leave(
            [result.name for result in search.flipped],
            "it depends on the signs of eigenvectors or singular vectors, and float64 chooses "
            "others. Fix the signs, as by making the largest element of each vector positive",
        )
        self._note(
            [result.name for result in left if result in search.tipped],
            "Rounding tips near ties, as in a ReLU, a sign or a top-k, and that moves {}. "
            "Opposite roundings tip others, so no line is to blame.",
        )
        left = [r for r in left if r not in (*broken, *search.not_repeated, *search.tipped)]
        if len(search.culprits) == MOST_CULPRITS:
            self.notes.append(f"The search stops at {MOST_CULPRITS} lines, so there may be more.")
        elif not search.culprits:
            self._note([r.name for r in left], "The error of {} is many roundings that add up.")
        return sorted(search.culprits.values(), key=lambda culprit: -culprit.error)


def _spoiled(results: list[Result]) -> list[Result]:
    return [result for result in results if result.error > result.limit]


def _spoiled_without_tf32(results: list[Result]) -> list[Result]:
    """Copies of those that TF32 went into, with the limits that they would have on a CPU."""
    return _spoiled([replace(r, ignores_tf32=True) for r in results if r.precision is TF32])
