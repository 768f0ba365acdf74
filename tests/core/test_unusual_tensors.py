"""Tensors that are not plain memory get a report, and raise no false alarm."""

import pytest
import torch
from torch import nn

from edgewise import find_nonfinite
from tests.core.diagnostics import (
    EAGER,
    assert_born_in,
    assert_ok,
    each_eager_diagnostic,
    needs_all_layouts,
)
from tests.processes import isolated, join_ranks

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors:UserWarning")


def assert_no_false_alarm(report):
    assert report.ok or report.unchecked, str(report)
    for findings in ("mismatches", "origin", "promotions"):
        assert not getattr(report, findings, None), str(report)


@each_eager_diagnostic
@pytest.mark.parametrize(
    ("layout", "flatten"),
    [
        (torch.jagged, lambda y: y.values()),
        pytest.param(torch.strided, lambda y: y.to_padded_tensor(0.0), marks=needs_all_layouts),
    ],
    ids=["jagged", "strided"],
)
def test_a_nested_tensor_gets_a_report(layout, flatten, diagnose):
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=layout)
    assert_no_false_alarm(diagnose(lambda model, x: flatten(model(x)), nn.Linear(3, 2), x))


@needs_all_layouts
@each_eager_diagnostic
def test_a_sparse_operand_gets_a_report(diagnose):
    edges, features = torch.eye(3).to_sparse(), torch.randn(3, 2, requires_grad=True)
    assert_no_false_alarm(diagnose(torch.sparse.mm, edges, features))


@isolated()
def test_a_dtensor_gets_a_report_and_is_restored():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def step(weight, optimizer):
        loss = (weight * weight).sum()
        loss.backward()
        optimizer.step()
        return loss

    join_ranks()
    values = torch.randn(4, 2)
    mesh = init_device_mesh("cpu", (1,))
    weight = nn.Parameter(distribute_tensor(values.clone(), mesh, [Shard(0)]))
    for name, diagnose in EAGER.items():
        assert_no_false_alarm(diagnose(step, weight, torch.optim.SGD([weight], 0.1)))
        assert weight.to_local().equal(values), name
        assert weight.grad is None, name


def test_a_nan_among_the_nested_tensors_that_an_encoder_makes_for_itself_has_an_origin():
    def encode(encoder, x, is_padding):
        with torch.no_grad():
            return encoder(x, src_key_padding_mask=is_padding)  # <- here

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    x, is_padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[2], [4]])
    x[0, 0, 0] = 1e38
    assert encode(encoder.eval(), x, is_padding).isnan().any()
    assert_born_in(find_nonfinite(encode, encoder, x, is_padding), encode)


@pytest.mark.parametrize("name", ["find_nonfinite", "find_promotions"])
def test_a_layer_may_be_built_inside_the_step(name):
    assert_ok(EAGER[name](lambda x: nn.Linear(2, 2)(x), torch.ones(2)))
