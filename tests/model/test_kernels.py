"""The kernel that AMD CPUs use, against torch's own. It runs on any x86 CPU."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.plain import close
from vlmlens._model import kernels
from vlmlens._model.kernels import projected

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the kernel is for x86 CPUs")


@pytest.fixture(autouse=True)
def as_on_amd(monkeypatch):
    monkeypatch.setattr(kernels, "_IS_FASTER", True)
    torch.manual_seed(0)


@pytest.mark.parametrize("bias", [False, True])
def test_the_fast_kernel_equals_the_plain_one(bias):
    linear = torch.nn.Linear(400, 357, bias=bias)
    x = torch.randn(9, 3, 400).transpose(0, 1)
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        close(projected(linear, x), linear(x), 1e-5)
    assert "mkldnn::_linear_pointwise" in [event.name for event in seen.events()]


def test_a_graph_does_not_change_the_rounding():
    linear = torch.nn.Linear(400, 357)
    x = torch.randn(3, 9, 400)
    with torch.no_grad():
        expected = projected(linear, x)
    assert torch.equal(projected(linear, x.requires_grad_()), expected)


@pytest.mark.parametrize("trainable", [False, True])
def test_first_and_second_gradients_equal_the_plain_ones(trainable):
    linear = torch.nn.Linear(400, 357).requires_grad_(trainable)
    x = torch.randn(3, 9, 400, requires_grad=True)
    leaves = [x, *linear.parameters()] if trainable else [x]

    def gradients(output):
        output[:, 0] = 0  # as a hook may do
        first = torch.autograd.grad(output.sin().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), leaves)

    for ours, plain in zip(gradients(projected(linear, x)), gradients(linear(x)), strict=True):
        close(ours, plain, 1e-3)


def test_a_jacobian_equals_the_plain_one():
    linear = torch.nn.Linear(400, 357).requires_grad_(False)
    x = torch.randn(9, 400)
    close(torch.func.jacrev(lambda x: projected(linear, x)[0, :3])(x)[:, 0], linear.weight[:3], 1e-6)


def test_overflow_stays_in_its_row():
    x = torch.randn(9, 400)
    x[4, 0] = torch.inf
    assert projected(torch.nn.Linear(400, 357), x).isfinite().all(-1).tolist() == [row != 4 for row in range(9)]


@pytest.mark.parametrize(("rows", "is_used"), [(7, False), (8, True), (30, True), (31, False)])
def test_the_kernel_is_used_only_for_the_sizes_that_it_suits(monkeypatch, rows, is_used):
    monkeypatch.setattr(kernels, "_MAX_ROWS", 30)
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        projected(torch.nn.Linear(400, 357), torch.randn(1, rows, 400))
    assert ("mkldnn::_linear_pointwise" in [event.name for event in seen.events()]) == is_used
