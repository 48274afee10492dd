import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.plain import close
from vlmlens.model.decoder import kernels
from vlmlens.model.decoder.kernels import projected


@pytest.fixture(autouse=True)
def as_on_amd(monkeypatch):
    monkeypatch.setattr(kernels, "_AMD", True)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the other kernel is for x86 CPUs")
@pytest.mark.parametrize("bias", [False, True])
def test_the_fast_kernel_equals_the_plain_one(bias):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(300, 257, bias=bias).requires_grad_(False), torch.randn(9, 3, 300).transpose(0, 1)
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        close(projected(linear, x), linear(x), 1e-5)
    assert "mkldnn::_linear_pointwise" in [event.name for event in seen.events()]


def test_gradients_pass_through_a_large_layer():
    linear, x = torch.nn.Linear(300, 257).requires_grad_(False), torch.ones(9, 300, requires_grad=True)
    projected(linear, x).sum().backward()
    close(x.grad[0], linear.weight.sum(0), 1e-5)
