"""Python's own state is restored, whatever holds it and however the step reaches it."""

import collections
import dataclasses
import functools
import heapq
import importlib
import operator
import random
import sys
import types

import numpy as np
import pytest
import torch

from tests.core.diagnostics import EAGER, Cases, assert_ok, each, in_each_framework_each_diagnostic
from tests.core.snapshots import assert_harmless, differences, snapshot

# Each returns some state, and a function that changes that state and returns a number.
STATES = Cases()
STEPS = None


class Metrics(dict):
    steps = 0


class Output(collections.OrderedDict):
    """As in transformers: items are attributes too, and none may be removed."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        object.__setattr__(self, key, value)

    def _refuse(self, *args, **kwargs):
        raise TypeError("an Output cannot be changed in this way")

    __delitem__ = pop = setdefault = update = _refuse


def halve(output):
    output["scale"] = output["scale"] / 2
    return output.scale


def count_on(metrics):
    metrics.steps += 1
    return metrics.steps


# How to make one, and how to change it.
CONTAINERS = {
    "list": (lambda: [1, 2, 3], lambda items: items.pop()),
    "list, sorted": (lambda: [3, 1, 2], lambda items: items[0] + (items.sort() or 0)),
    "list in a tuple": (lambda: ({"queue": [1, 2, 3]},), lambda items: items[0]["queue"].pop(0)),
    "heap": (lambda: [1, 2, 3], heapq.heappop),
    "dict": (lambda: {"a": 1, "b": 2, "c": 3}, lambda items: items.pop(next(iter(items)))),
    "defaultdict": (lambda: collections.defaultdict(int), lambda d: d[len(d)] + len(d)),
    "Counter": (collections.Counter, lambda seen: seen.update("ab") or seen["a"]),
    "OrderedDict, reordered": (
        lambda: collections.OrderedDict(a=1, b=2),
        lambda cache: cache.move_to_end(next(iter(cache))) or next(iter(cache.values())),
    ),
    "UserDict": (lambda: collections.UserDict(a=1, b=2, c=3), lambda batch: batch.popitem()[1]),
    "UserList": (lambda: collections.UserList([1, 2, 3]), lambda items: items.pop()),
    "full deque": (lambda: collections.deque([1, 2], 2), lambda w: w.append(sum(w)) or w[0]),
    "set": (lambda: {0}, lambda seen: seen.add(len(seen)) or len(seen)),
    "bytearray": (lambda: bytearray(b"abc"), lambda data: data.pop() / 100),
    "dict with attributes": (lambda: Metrics(loss=1), count_on),
    "model output": (lambda: Output(scale=1), halve),
    "namespace": (lambda: types.SimpleNamespace(steps=0), count_on),
    "NumPy +=": (lambda: np.ones(3), lambda a: float(operator.iadd(a, 1)[0])),
    "NumPy out=": (lambda: np.ones(3), lambda a: float(np.add(a, 1, out=a)[0])),
    "NumPy view": (lambda: np.ones((2, 2)), lambda a: a.T[0].fill(a.sum()) or float(a[1, 0])),
    "NumPy shuffle": (lambda: np.arange(1, 9), lambda a: np.random.shuffle(a) or int(a[0])),
    "Random": (lambda: random.Random(0), lambda rng: rng.gauss(2, 0.1)),
    "RandomState": (lambda: np.random.RandomState(0), lambda rng: rng.normal(2, 0.1)),
    "spawned": (lambda: np.random.default_rng(0), lambda rng: rng.spawn(1)[0].normal(2, 0.1)),
    "NumPy objects": (lambda: np.array([1, 2], object), lambda a: a.fill(a[0] + 1) or a[0]),
    "Generator": (lambda: np.random.default_rng(0), lambda rng: rng.normal(2, 0.1)),
}


# The diagnostics share one journal.
@pytest.mark.sweep("diagnose")
@in_each_framework_each_diagnostic
@pytest.mark.parametrize("is_captured", [False, True], ids=["argument", "captured"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_is_restored(name, is_captured, fw, diagnose):
    make, change = CONTAINERS[name]

    def step(x, state):
        return fw.xp.sin(x) * change(state)

    def build():
        x, state = fw.array([0.5, 1.0]), make()
        return (lambda x: step(x, state), [x], state) if is_captured else (step, [x, state], state)

    assert_ok(assert_harmless(build, diagnose))


@STATES.add
def a_cache_filled_on_first_use():
    class Rotary:
        def table(self):
            if not hasattr(self, "_table"):
                self._table = 1 + random.random()
            return self._table

    rotary = Rotary()
    return rotary, rotary.table


@STATES.add
def a_cached_property():
    class Data:
        @functools.cached_property
        def scale(self):
            return 1 + random.random()

    data = Data()
    return data, lambda: data.scale


@STATES.add
def slots_both_set_and_unset():
    class Meter:
        __slots__ = ("count", "last")

        def update(self):
            self.last, self.count = self.count, self.count + 1
            return self.count

    meter = Meter()
    meter.count = 0
    return meter, meter.update


@STATES.add
def a_property_with_a_setter():
    class Schedule:
        def __init__(self):
            self._steps, self.changes = 0, []

        @property
        def steps(self):
            return self._steps

        @steps.setter
        def steps(self, steps):
            self.changes.append(steps)
            self._steps = steps

    schedule = Schedule()
    return schedule, lambda: count_on(schedule)


@STATES.add
def attributes_with_computed_names():
    log = types.SimpleNamespace(train_steps=0, train_losses=[])

    def change(split="train"):
        setattr(log, f"{split}_steps", getattr(log, f"{split}_steps") + 1)
        getattr(log, f"{split}_losses").append(1.0)
        return len(getattr(log, f"{split}_losses"))

    return log, change


@STATES.add
def attributes_reached_through_vars():
    log = types.SimpleNamespace(train=[], test=[])

    def change():
        for losses in vars(log).values():
            losses.append(1.0)
        return len(losses)

    return log, change


@STATES.add
def attributes_that_a_wrapper_forwards():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    wrapper = Wrapper(types.SimpleNamespace(queue=[1, 2, 3]))
    return wrapper, lambda: wrapper.queue.pop()


@STATES.add
def an_attribute_that_is_deleted():
    trainer = types.SimpleNamespace(warmup=2)

    def change():
        if hasattr(trainer, "warmup"):
            del trainer.warmup
            return 2
        return 1

    return trainer, change


@STATES.add
def a_frozen_dataclass_that_holds_a_list():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Plan:
        rates: list

    plan = Plan([1, 2, 3])
    return plan, lambda: plan.rates.pop()


@STATES.add
def a_bound_method_of_a_list():
    rates = [1, 2, 3]
    return rates, rates.pop


@STATES.add
def what_a_generator_expression_changes():
    meters = [types.SimpleNamespace(steps=0) for _ in range(3)]
    return meters, lambda: sum(count_on(meter) for meter in meters)


@STATES.add
def one_record_of_many():
    records = [{"uses": []} for _ in range(12_000)]

    def change(index=7_337):
        records[index]["uses"].append(1)
        return len(records[index]["uses"])

    return records[7_336:7_339], change


class Variable:
    """Shows `snapshot` a variable that no object holds."""

    def __init__(self, read):
        self.state_dict = lambda: {"value": read()}


@STATES.add
def a_global_counter():
    global STEPS
    STEPS = 0

    def change():
        global STEPS
        STEPS += 1
        return STEPS

    return Variable(lambda: STEPS), change


@STATES.add
def a_global_that_the_step_creates():
    globals().pop("LAST", None)

    def change():
        global LAST
        LAST = 2
        return LAST

    return Variable(lambda: "LAST" in globals()), change


@STATES.add
def a_nonlocal_counter():
    steps = 0

    def change():
        nonlocal steps
        steps += 1
        return steps

    return Variable(lambda: steps), change


@STATES.add
def a_counter_on_the_class():
    class Layer:
        calls = 0

        def __call__(self):
            type(self).calls += 1
            return self.calls

    return Variable(lambda: Layer.calls), Layer()


@STATES.add
def a_counter_on_the_function():
    def change():
        change.calls += 1
        return change.calls

    change.calls = 0
    return Variable(lambda: change.calls), change


@STATES.add
def a_mutable_default():
    rates = [1, 2, 3]
    return rates, lambda *, rates=rates: rates.pop()


@pytest.mark.sweep("diagnose")
@in_each_framework_each_diagnostic
@each(STATES)
def test_state_is_restored(case, fw, diagnose):
    def build():
        state, change = case()
        return lambda x: fw.xp.sin(x) * change(), [fw.array([0.5, 1.0])], state

    assert_ok(assert_harmless(build, diagnose))


def test_each_case_really_changes_its_state():
    containers = [(make(), change) for make, change in CONTAINERS.values()]
    cases = [(state, functools.partial(change, state)) for state, change in containers]
    for state, change in cases + [case() for case in STATES]:
        before = snapshot(state)
        change()
        assert differences(before, snapshot(state)), state


def test_code_that_a_template_engine_runs_as_a_module_with_no_name_is_followed():
    code = compile("value = 2", "template", "exec")

    def step(x):
        exec(code, names := {"__file__": "template"})
        return x * names["value"]

    assert_ok(EAGER["find_nonfinite"](step, torch.ones(2)))


@pytest.mark.parametrize("name", EAGER)
def test_a_module_first_imported_in_the_step_stays_whole(name, fw, tmp_path, monkeypatch):
    (tmp_path / "early_registry.py").write_text("GAINS = {}\n")
    (tmp_path / "late_plugin.py").write_text(
        "import early_registry\nearly_registry.GAINS['late'] = 2\nCALLS = []\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry = importlib.import_module("early_registry")

    def step(x):
        gains = registry.GAINS
        import late_plugin

        late_plugin.CALLS.append(1)
        return fw.xp.sin(x) * gains["late"] * len(late_plugin.CALLS)

    x = fw.array([0.5, 1.0])
    try:
        assert_ok(EAGER[name](step, x))
        # An import runs once, so what it registered must not be taken away.
        assert step(x).tolist() == (fw.xp.sin(x) * 2).tolist()
    finally:
        for module in ("early_registry", "late_plugin"):
            sys.modules.pop(module, None)
