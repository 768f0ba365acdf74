"""Generates a random training script: some pieces of state, and a way to reach each one.

The script is written out as source and imported. So its step reaches state by the very bytecode
that a person's would, and a failure can be read, and run, as an ordinary file.

Every script has the same three latent bugs, each on a line that ends in its name. A healthy batch
triggers none of them, so one compiled step serves for training and for every bug.
"""

import importlib
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.core.snapshots import seed_global_generators

# How the step spells a piece of state, and the line that puts the piece there.
WAYS = {
    "argument": ("{name}", ""),
    "default": ("{name}", ""),
    "partial": ("{name}", ""),
    "closure": ("{name}", ""),
    "method": ("self.{name}", "self.{name} = {name}"),
    "class attribute": ("Shared.{name}", "Shared.{name} = {name}"),
    "global": ("{NAME}", "{NAME} = {name}"),
    "another module": ("elsewhere.{name}", "elsewhere.{name} = {name}"),
}
_PARAMETERS = ("argument", "default", "partial")

_SCRIPT = """\
{header}

class Shared:
    pass


class Trainer:
    pass


def build():
{build}
"""


@dataclass(frozen=True)
class Piece:
    """One piece of state. `$name` stands for a piece in the lines that it adds to the step."""

    name: str
    make: str
    before: str = ""
    after: str = ""
    # The step assigns to it, and does not only change it in place.
    is_rebound: bool = False


@dataclass(frozen=True)
class Program:
    # Imports and definitions.
    header: str
    pieces: list
    # Computes `loss` from `batch` and `weight`, between the pieces' `before` and `after`.
    core: str
    # By the name of the piece.
    ways: dict
    # What the step is wrapped in.
    wrapper: str = "{}"

    def source(self, elsewhere):
        header = f"import functools\n\nimport {elsewhere} as elsewhere\n{self.header}"
        return _SCRIPT.format(header=header, build=_indented(self._build()))

    def load(self, folder, name):
        """A fresh copy of the script. `folder` must be on the import path."""
        (folder / f"{name}_elsewhere.py").write_text("")
        (folder / f"{name}.py").write_text(self.source(f"{name}_elsewhere"))
        importlib.invalidate_caches()
        module = importlib.import_module(name)
        # After the imports, some of which consume random numbers.
        seed_global_generators(0)
        return Script(module.__file__, *module.build())

    def _build(self):
        yield from self._declarations("global", "global", self.pieces)
        yield from (f"{piece.name} = {piece.make}" for piece in self.pieces)
        yield from (f"{p.name} = {{'value': {p.name}}}" for p in self.pieces if self._is_boxed(p))
        yield "self = Trainer()"
        for piece in self.pieces:
            yield WAYS[self.ways[piece.name]][1].format(name=piece.name, NAME=piece.name.upper())

        bound, given, defaults = (self._reached_by(w) for w in ("partial", "argument", "default"))
        is_method = bool(self._reached_by("method"))
        parameters = [*bound, "batch", *given, *(f"{name}={name}" for name in defaults)]
        yield f"def step({', '.join(['self', *parameters] if is_method else parameters)}):"
        yield _indented(self._step())
        if is_method:
            yield "Trainer.step = step\nstep = self.step"
        yield f"step = {self.wrapper.format('step')}"
        if bound:
            yield f"step = functools.partial(step, {', '.join(bound)})"
        state = ", ".join(f"{piece.name}={self._spelling(piece)}" for piece in self.pieces)
        yield f"return step, [{', '.join(given)}], lambda: dict({state})"

    def _step(self):
        rebound = [piece for piece in self.pieces if piece.is_rebound]
        yield from self._declarations("global", "global", rebound)
        yield from self._declarations("nonlocal", "closure", rebound)
        yield "weight = 1.0"
        spellings = {piece.name: self._spelling(piece) for piece in self.pieces}
        before, after = [p.before for p in self.pieces], [p.after for p in self.pieces]
        for lines in (*before, self.core, *after):
            yield re.sub(r"\$(\w+)", lambda match: spellings[match[1]], lines)
        yield "return loss"

    def _declarations(self, keyword, way, pieces):
        return [f"{keyword} {self._spelling(p)}" for p in pieces if self.ways[p.name] == way]

    def _reached_by(self, way):
        return [name for name, own in self.ways.items() if own == way]

    def _is_boxed(self, piece):
        # Assigning to a parameter would change nothing outside the step.
        return piece.is_rebound and self.ways[piece.name] in _PARAMETERS

    def _spelling(self, piece):
        spelling = WAYS[self.ways[piece.name]][0].format(name=piece.name, NAME=piece.name.upper())
        return f"{spelling}['value']" if self._is_boxed(piece) else spelling


@dataclass(frozen=True)
class Script:
    filename: str
    # Called as `step(batch, *arguments)`.
    step: object
    arguments: list
    read_state: object

    def lines_marked(self, mark):
        lines = enumerate(Path(self.filename).read_text().splitlines(), 1)
        return [(self.filename, number) for number, line in lines if line.endswith(f"# {mark}")]


def choose_ways(rng, pieces):
    return {piece.name: rng.choice(list(WAYS)) for piece in pieces}


def _indented(blocks):
    return textwrap.indent("\n".join(filter(None, blocks)), "    ")


# State that is the same in either framework. `weight` scales the loss, so whatever feeds it
# must also be restored between a diagnostic's runs.
PYTHON_PIECES = [
    Piece("count", "0", "weight /= 1 + $count", "$count += 1", is_rebound=True),
    Piece("history", "[]", "weight += 0.1 * len($history)", "$history.append(detach(loss))"),
    Piece("window", "collections.deque(maxlen=2)", after="$window.append(detach(loss))"),
    Piece("seen", "set()", "weight += 0.1 * len($seen)", "$seen.add(len($seen))"),
    Piece(
        "metrics",
        "collections.defaultdict(float)",
        after="$metrics['total'] += detach(loss)\n$metrics['steps'] += 1",
    ),
    Piece(
        "cache",
        "{}",
        "if 'gain' not in $cache:\n    $cache['gain'] = 1 + random.random()\n"
        "weight *= $cache['gain']",
    ),
    Piece("visits", "np.zeros(3)", "weight += 0.1 * float($visits[1])", "$visits[1:] += 1"),
    Piece("python_rng", "random.Random(1)", "weight *= $python_rng.uniform(0.5, 1.5)"),
    Piece("numpy_rng", "np.random.default_rng(1)", "weight *= float($numpy_rng.uniform(1, 2))"),
    Piece("jitter", "0.5", "weight *= 1 + $jitter * random.random() * float(np.random.rand())"),
]
