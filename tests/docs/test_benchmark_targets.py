"""``python -m tests.benchmarks --check``, on a benchmark that only returns its table."""

import sys
from types import SimpleNamespace

import pytest

from tests.benchmarks.__main__ import main
from tests.benchmarks.timing import verdict


@pytest.fixture
def run(monkeypatch):
    def run(targets, *flags):
        # Some benchmarks give their rows as an iterator.
        rows = ([f"row {number}", target] for number, target in enumerate(targets))
        benchmark = SimpleNamespace(run=lambda: [(["Name", "Target"], rows)])
        monkeypatch.setitem(sys.modules, "tests.benchmarks.opinfo", benchmark)
        monkeypatch.setattr(sys, "argv", ["benchmarks", "opinfo", *flags])
        main()

    return run


@pytest.mark.parametrize("missed", [verdict(False), f"3: {verdict(False)}"])
def test_a_missed_target_fails_only_with_the_flag(run, missed, capsys):
    run([verdict(True), missed])
    with pytest.raises(SystemExit, match=r"missed:\nrow 1 \|"):
        run([verdict(True), missed], "--check")
    assert capsys.readouterr().out.count(f"| row 1 | {missed} |") == 2


def test_it_passes_only_if_there_was_a_target_to_meet(run):
    run(["", verdict(True)], "--check")
    with pytest.raises(SystemExit, match="no target"):
        run([""], "--check")
