"""Unedited modules against eager PyTorch."""

import pytest
import tg
import torch
from architectures import ARCHITECTURES
from tg.pytorch.structure import take_apart


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_module_gives_what_eager_pytorch_does(name):
    torch.manual_seed(0)
    make, draw = ARCHITECTURES[name]
    module = make().eval()
    example, inputs = draw(), draw()
    with torch.no_grad():
        expected = module(**inputs)
    for topology in ["cpu:1", "cpu:2"]:
        fast = tg.compile(module, (), example, topology=topology, spread=True)
        found = fast(**inputs)
        assert type(found) is type(expected)
        torch.testing.assert_close(take_apart(found)[0], take_apart(expected)[0], atol=1e-4, rtol=0)
    report = fast.plan.report()
    assert len(report["devices"]) == 2
    assert any(set(tensor["layout"]) - set("[_, ]") for tensor in report["tensors"])
