"""What a trace file holds, and the errors for a file that is damaged or does not fit the call."""

import io
import json
import math
import os
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from edgewise import find_divergence, save_trace
from tests.checks.divergence import stored
from tests.checks.divergence.answers import (
    assert_different,
    assert_same,
    mlp,
    normal,
)


@pytest.fixture
def path(tmp_path):
    save_trace(tmp_path / "before.trace", torch.sin, normal(4, 5))
    return tmp_path / "before.trace"


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_it_has_its_format_and_versions_and_no_pickle(path):
    members = members_of(path)
    document = json.loads(members.pop("trace.json"))
    assert (document["format"], document["versions"]["torch"]) == (1, torch.__version__)
    assert {"python", "edgewise", "numpy"} < document["versions"].keys()
    kinds = {np.load(io.BytesIO(data), allow_pickle=False).dtype.kind for data in members.values()}
    assert kinds <= set("biuf")


def test_its_size_follows_neither_the_weights_nor_the_activations(tmp_path):
    def size(width):
        model = mlp(width=width)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss

        save_trace(tmp_path / "step.trace", step, normal(width, width))
        return (tmp_path / "step.trace").stat().st_size

    assert size(512) < min(1.1 * size(128), 512 * 512 * 4 / 3)


def test_each_float32_element_of_a_result_takes_24_bytes_before_compression(tmp_path):
    weight = normal(16, 64, seed=1)

    def size(rows):
        path = tmp_path / "result.trace"
        save_trace(path, lambda x: 0.3 * (x @ weight).tanh(), normal(rows, 16))
        return sum(map(len, members_of(path).values()))

    assert (size(512) - size(256)) / (256 * 64) == pytest.approx(24, abs=0.1)


def test_a_damaged_file_is_refused_or_reads_as_before(path):
    whole, refusals = path.read_bytes(), []
    places = range(0, len(whole), 37)
    flipped = [whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :] for at in places]
    for damaged in [b"", b"hello", *(whole[:at] for at in places), *flipped]:
        path.write_bytes(damaged)
        try:
            # Some bytes of an archive, such as its dates, mean nothing.
            report = find_divergence(path, torch.sin, normal(4, 5))
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert (report.ok, report.gap.size, len(damaged)) == (True, 0, len(whole))
    assert len(refusals) > 1.5 * len(places)
    assert [text for text in refusals if "before.trace is damaged" not in text] == []


def test_a_pickle_in_it_is_not_loaded(path):
    pickled = io.BytesIO()
    np.save(pickled, np.array([SimpleNamespace()]), allow_pickle=True)
    rewrite(path, members_of(path) | {"0.npy": pickled.getvalue()})
    with pytest.raises(ValueError, match=r"before\.trace is damaged.*allow_pickle"):
        find_divergence(path, torch.sin, normal(4, 5))


def test_a_newer_format_is_called_so(path):
    rewrite(path, {"trace.json": json.dumps({"kind": "edgewise trace", "format": 2})})
    with pytest.raises(ValueError, match=r"before\.trace is a trace in format 2.*upgrade edgewise"):
        find_divergence(path, torch.sin, normal(4, 5))


def with_element(value):
    x = normal(40, 50).tril()
    x[3, 40] = value
    return x


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda: {"x": with_element(1)}, r"\['x'\] has different values"),
        (lambda: {"x": with_element(-math.inf)}, r"\['x'\] has different values"),
        (lambda: {"x": with_element(0).flip(0)}, r"\['x'\] has different values"),
        (lambda: {"x": with_element(0).T}, r"shape \[50, 40\] in this call, but .* \[40, 50\]"),
        (lambda: {"ids": torch.arange(9000).roll(1)}, r"\['ids'\] has different values"),
        (lambda: {"ids": None}, r"\['ids'\] is in the trace, but missing from this call"),
        (lambda: {"more": 1}, r"the trace has no argument 0\['more'\]"),
        (lambda: {"scale": 3}, "is 3 in this call, but 2"),
        (lambda: {"text": "a" * 300 + "c"}, r"\['text'\] is 'aaa"),
    ],
    ids=["element", "mask", "order", "shape", "tokens", "fewer", "more", "number", "long text"],
)
def test_other_inputs_are_refused(tmp_path, change, text):
    def fn(batch):
        return batch["x"].float().sin().sum()

    batch = {"x": with_element(0), "ids": torch.arange(9000), "scale": 2, "text": "a" * 300 + "b"}
    save_trace(tmp_path / "a.trace", fn, batch)
    with pytest.raises(ValueError, match=f"a.trace was saved with different inputs: .*{text}"):
        find_divergence(tmp_path / "a.trace", fn, batch | change())
    assert_same(find_divergence(tmp_path / "a.trace", fn, batch | {"x": batch["x"].bfloat16()}))


def test_other_keywords_are_refused_unless_they_are_the_candidates(tmp_path):
    x, path = normal(4, 5), tmp_path / "a.trace"
    save_trace(path, torch.softmax, x, kwargs={"dim": 0})
    with pytest.raises(ValueError, match=r"`dim` is 1 in this call, but 0.*candidate_kwargs"):
        find_divergence(path, torch.softmax, x, kwargs={"dim": 1})
    report = find_divergence(path, torch.softmax, x, candidate_kwargs={"dim": 1})
    assert_different(report)


@pytest.mark.parametrize(
    ("saved", "given", "text"),
    [
        (False, True, "has no gradients"),
        (True, sum, "do not pass a function"),
        (sum, True, "pass the same function here"),
    ],
)
def test_another_loss_is_refused(tmp_path, saved, given, text):
    x = normal(4).requires_grad_()
    save_trace(tmp_path / "a.trace", torch.sin, x, grad=saved)
    with pytest.raises(ValueError, match=text):
        find_divergence(tmp_path / "a.trace", torch.sin, x, grad=given)


def test_the_gradients_of_a_trace_are_compared_by_default(tmp_path):
    x = normal(4).requires_grad_()
    save_trace(tmp_path / "a.trace", torch.sin, x, grad=True)
    report = find_divergence(tmp_path / "a.trace", lambda x: (x + x.detach()).div(2).sin(), x)
    assert (report.verdict, report.gap.output) == ("different", "the gradient of argument 0")


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch, error):
    def fail(_):
        raise error

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        save_trace(path, torch.cos, normal(4, 5))
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_path_that_cannot_be_written_is_refused_before_any_run(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        save_trace(tmp_path / "none" / "a.trace", pytest.fail, normal(3))
    with pytest.raises(ValueError, match="is not a file"):
        save_trace(tmp_path, pytest.fail, normal(3))
    with pytest.raises(TypeError, match="must be the path to write"):
        save_trace(torch.sin, normal(3))


@pytest.mark.parametrize("number", [1])
def test_a_trace_of_each_released_format_still_works(number):
    path, x = Path(stored.__file__).with_name(f"format_{number}.trace"), stored.inputs()
    assert_same(find_divergence(path, stored.program(), x))
    assert_same(find_divergence(path, stored.program(torch.bfloat16), x.bfloat16()))
    report = find_divergence(path, stored.program(approximate="tanh"), x)
    assert [(s.side, s.op) for s in report.suspects[:2]] == [
        ("candidate", "gelu"),
        ("reference", "gelu"),
    ]
    assert report.suspects[1].source == "hidden = F.gelu(x @ first, approximate=approximate)"
