"""The compiler is blamed for its own bugs, on the lines that show them, and for no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from edgewise import find_divergence
from tests.cases.casebook import marked_lines
from tests.checks.divergence.answers import assert_diverges_in, assert_same, lines_named, normal
from tests.core.diagnostics import lines_of


def swaps_sin_for_cos(graph, example_inputs):
    for node in graph.graph.nodes:
        if node.target == "sin" and node.args[0].target == "exp":
            node.target = "cos"
    graph.recompile()
    return graph.forward


def test_the_span_is_the_lines_that_the_users_backend_needs_to_go_wrong():
    def program(x):
        x = x.tanh() + 1
        torch._dynamo.graph_break()
        x = x.sin() * 2
        x = x.exp()  # <- here
        x = x.sin()  # <- here
        return x + 1

    compiled, x = torch.compile(program, backend=swaps_sin_for_cos), normal(9)
    before = compiled(x)
    report = find_divergence(program, compiled, x)
    assert report.verdict == "compiler", str(report)
    assert lines_of(*report.suspects) == marked_lines(program)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x).equal(before)
    assert_same(find_divergence(program, torch.compile(program, backend="eager"), x))


def test_a_bug_in_compiled_code_is_not_blamed_on_the_compiler():
    def candidate(x):
        return x.exp().tanh()  # <- here

    compiled = torch.compile(candidate, backend="eager")
    assert_diverges_in(find_divergence(lambda x: x.exp().sin(), compiled, normal(9)), candidate)


def test_the_span_reaches_into_a_loop():
    def program(x):
        def body(total, row):
            shifted = row * 3
            large = shifted + 1e8  # <- here
            return total + (large - 1e8), None  # <- here

        return jnp.sin(jax.lax.scan(body, x[0], x)[0])

    def eager(x):
        with jax.disable_jit():
            return program(x)

    x = jnp.asarray(normal(5, 7))
    if np.allclose(eager(x), jax.jit(program)(x)):
        pytest.skip("this compiler does not fold the two constants")
    report = find_divergence(eager, jax.jit(program), x)
    assert report.verdict == "compiler", str(report)
    assert lines_of(*report.suspects) == marked_lines(program)
    assert not lines_named(report, "reference")
