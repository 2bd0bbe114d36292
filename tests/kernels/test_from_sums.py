import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, assert_close, on_kernels, randn
from tritonops.kernels.norm.batch.from_sums import backward_from_sums
from tritonops.runtime import poisoned, target_for


@pytest.mark.parametrize(("parts", "launched"), [(1, 2), (37, 2), (5001, 3)])
def test_gradients_from_sums_in_any_number_of_parts(parts, launched):
    x, g, gamma = randn(3, 10, 5, 7, channels_last=True), randn(3, 10, 5, 7), randn(10)
    exact = [tensor.cpu().double().requires_grad_() for tensor in (x, torch.zeros(10), gamma)]
    y = F.batch_norm(exact[0], None, None, exact[2], exact[1], training=True)
    expected = torch.autograd.grad(y, exact, g.cpu().double())
    stats = torch.stack(torch.var_mean(x, (0, 2, 3), correction=0)[::-1])
    sums = (torch.stack(expected[1:])[:, None] * torch.rand(2, parts, 10).softmax(1)).to(DEVICE, torch.float32)
    before = sums.clone()
    with on_kernels() as launches:
        results = tuple(poisoned(torch.empty_like(like)) for like in (x, gamma, gamma))
        backward_from_sums(target_for(x), results, g, x, (gamma, None, stats, stats), 1e-5, sums, 105)
    assert len(launches) == launched and torch.equal(sums, before)
    for pair in zip(results, expected, strict=True):
        assert_close(*pair)
