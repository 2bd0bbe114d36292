"""A `cat` along channels, whose parts are written in their places."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.fusion.support import Net, Pair, compiled, conv, image
from tests.harness import DEVICE, on_kernels
from tritonops.autograd.joins import Buffer
from tritonops.fusion.counting import count_step, scratch_copy


def layers(function):
    convs = {"a": conv(8), "b": conv(8, size=1), "c": conv(8), "up": nn.ConvTranspose2d(8, 8, 2, 2), "odd": conv(8, 3)}
    wide = {f"from{width}": conv(width, 8, 1) for width in (11, 16, 24, 32)}
    norms = {"n": nn.BatchNorm2d(8), "o": nn.BatchNorm2d(8), "n16": nn.BatchNorm2d(16), "n24": nn.BatchNorm2d(24)}
    return Net(function, **convs, **wide, **norms, halves=conv(8, 16, 1), g=nn.GroupNorm(2, 8))


def copies(pair, x):
    """The elements that a step's cats and changes of layout write, in units of x."""
    model = tritonops.optimize(scratch_copy(pair.model))
    kernels = itertools.chain(*count_step(model, (x.cpu(),), {}, True))
    return sum(each.bytes for each in kernels if "cat" in each.name or "copy_" in each.name) / (2 * x.nbytes)


def branches(m, x):
    return m.from32(torch.cat([m.n(m.a(x)).relu(), m.b(x), F.max_pool2d(x, 3, 1, 1), m.o(m.c(x)).add(x).relu()], 1))


def other_makers(m, x):
    y = m.a(x)
    resized = F.interpolate(F.avg_pool2d(y, 2), scale_factor=2, mode="bilinear")
    return m.from32(torch.cat([F.silu(m.g(y)), resized, y.sin() * y, F.avg_pool2d(y, 3, 1, 1)], 1)).contiguous()


def u_net(m, x):
    skip = m.n(m.a(x)).relu()
    return m.from16(torch.cat([F.pad(m.up(m.c(F.max_pool2d(skip, 2))), [0, 0, 0, 0]), skip], 1))


def dense(m, x):
    maps = [m.a(x)]
    for layer in (m.b, m.from16, m.from24):
        maps.append(F.leaky_relu(layer(torch.cat(maps, 1)), 0.2))
    return m.from32(torch.cat(maps, 1))


def dense_with_norms(m, x):
    maps = [F.max_pool2d(m.a(x), 3, 1, 1)]
    for norm, layer in ((m.n, m.b), (m.n16, m.from16)):
        maps.append(layer(norm(torch.cat(maps, 1)).relu()))
    return m.from24(m.n24(torch.cat(maps, 1)).relu())


def prepended(m, x):
    y = m.a(x)
    y = torch.cat([m.b(y), y], 1)
    return m.from24(torch.cat([m.from16(y), y], 1))


def c2f(m, x):
    maps = list(F.silu(m.n16(m.halves(x))).chunk(2, 1))
    maps.append(maps[-1] + F.silu(m.n(m.a(maps[-1]))))
    return m.from24(torch.cat(maps, 1))


def nested(m, x):
    return m.from24(torch.cat([m.a(x), torch.cat([m.b(x), m.c(x)], 1)], 1))


def across_stages(m, x):
    skip = m.n(m.a(x)).relu()
    inner = m.b(skip).cumsum(2)  # which no stage takes
    return m.from16(torch.cat([skip, m.c(inner)], 1))


FREE = [branches, other_makers, u_net, dense, dense_with_norms, prepended, c2f, nested, across_stages]
QUICK = (dense_with_norms, c2f)


def some_slow(functions):
    return [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in functions]


def channels_last_image():
    return image(2, 8, 4, 4).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("function", some_slow(FREE))
def test_a_cat_copies_nothing(function):
    pair, x = Pair(layers(function)), channels_last_image()
    assert not [each for each in pair.check(x, kernels=True) if "cat" in each.name and each.bytes >= x.nbytes]
    pair.check(x + 1, kernels=True)  # which is replayed
    pair.both(nn.Module.eval)
    with torch.no_grad():
        assert not [launch for launch in pair.check(x, kernels=True) if "cat" in launch.name]


@pytest.mark.parametrize(
    "function", [pytest.param(f, marks=pytest.mark.slow if f in QUICK else pytest.mark.exhaustive) for f in FREE]
)
def test_slices_on_the_plans_of_a_gpu(function):
    pair, x = Pair(layers(function)), channels_last_image()
    model = copy.deepcopy(pair.model).half()
    exact = pair.oracle(x)
    exact.sum().backward()
    with on_kernels():
        y = tritonops.optimize(model)(x.half())
        y.sum().backward()
    found = [(y, exact), *((a.grad, b.grad) for a, b in zip(model.parameters(), pair.oracle.parameters(), strict=True))]
    for ours, theirs in found:
        assert theirs is None or (ours - theirs).abs().median() <= 0.02 * (1 + theirs.abs().mean())


def returned(m, x):
    return torch.cat([m.a(x).relu(), m.b(x)], 1)


def part_returned(m, x):
    y = m.a(x).relu()
    return m.from16(torch.cat([y, m.b(x)], 1)), y


def written_after(m, x):
    y = m.a(x)
    both = torch.cat([y, m.b(x)], 1)
    both[:, 1] = 0
    y[:, 2] = 1
    return m.from16(both) + y


def viewed(m, x):
    y = m.a(x)
    dense = y if y.is_contiguous() else y.permute(0, 2, 3, 1)  # cuDNN makes a float64 result channels-first
    return m.from16(torch.cat([y, m.b(x)], 1)) + dense.view(2, -1).mean()


def twice(m, x):
    y, z = m.a(x), m.b(x)
    return m.from24(torch.cat([y, z, y], 1)) + m.from16(torch.cat([z, m.c(y)], 1))


def unaligned(m, x):
    y = m.a(x)
    return m.from11(torch.cat([m.odd(y), y], 1))


def promoted(m, x):
    return m.from16(torch.cat([m.a(x), m.b(x).float() * 2], 1))


def with_a_channels_first_part(m, x):
    return torch.cat([m.a(x), x.contiguous()], 1).relu()


def added_apart(m, x):
    """The sum is larger than the convolution's result, so the block takes several steps."""
    return m.from16(torch.cat([F.gelu(m.n(m.a(x[:1])) + x), F.gelu(m.b(x))], 1))


def pieces_for_two_readers(m, x):
    a, b = m.halves(x).split([8, 8], 1)
    y = torch.cat([a, b, m.a(b) * a], 1)
    return m.from24(y + y.roll(1, 1)), m.c(a)


def frozen_part(m, x):
    with torch.no_grad():
        y = m.a(x)
    return m.from16(torch.cat([y, m.b(y)], 1))


def checkpointed(m, x):
    return checkpoint(lambda x: dense(m, x) + u_net(m, x), x, use_reentrant=False)


def rows_as_many_as_features(m, x):
    """Linear layers that run as convolutions have a result of the same shape, with two axes swapped."""
    rows = x.flatten(2)[..., :8].contiguous()
    weight = m.b.weight.view(8, 8)
    return torch.cat([F.linear(F.gelu(F.linear(rows, weight)), weight), rows.sin()], 1).cos()


OTHERS = [returned, part_returned, written_after, viewed, twice, unaligned, promoted, with_a_channels_first_part]
OTHERS += [added_apart, pieces_for_two_readers, frozen_part, checkpointed, rows_as_many_as_features]


@pytest.mark.slow
@pytest.mark.parametrize("function", OTHERS)
def test_what_could_tell_a_slice_sees_none(function):
    pair = Pair(layers(function).to(memory_format=torch.channels_last))
    pair.check(channels_last_image(), kernels=True, tolerance=1e-6)
    with torch.no_grad():
        pair.check(channels_last_image(), kernels=True, tolerance=1e-6)


@torch.no_grad()
def test_a_cat_that_promotes_opens_no_buffer():
    pair = Pair(layers(promoted))
    with mock.patch.object(Buffer, "opened", autospec=True, side_effect=Buffer.opened) as opened:
        pair.check(channels_last_image(), kernels=True, tolerance=1e-6)
    assert not opened.called


def test_a_returned_cat_may_be_written_to():
    pair, x = Pair(layers(returned)), image(2, 8, 4, 4)
    with on_kernels(None):
        for model in (pair.ours, pair.oracle):
            model(x).neg_().sum().backward()
    torch.testing.assert_close(pair.model.a.weight.grad, pair.oracle.a.weight.grad)
    with torch.no_grad():
        assert not [launch for launch in pair.check(x, kernels=True) if "cat" in launch.name]


@pytest.mark.slow
@pytest.mark.parametrize("function", [dense, dense_with_norms, c2f, across_stages])
def test_retained_graphs_and_second_derivatives(function):
    pair, found = Pair(layers(function)), []
    first, second = channels_last_image().requires_grad_(), channels_last_image()
    for model in (pair.ours, pair.oracle):
        with on_kernels(None, must_launch=model is pair.ours):
            loss = model(first).sin().sum()
            model(second)
            once, again = (torch.autograd.grad(loss, first, retain_graph=True) for _ in range(2))
            (slope,) = torch.autograd.grad(loss, first, create_graph=True)
            found.append((once, again, torch.autograd.grad(slope.square().sum(), [first, model.a.weight])))
    torch.testing.assert_close(*found)


@pytest.mark.slow
@pytest.mark.parametrize("way", [tritonops.optimize, compiled])
def test_other_sizes_and_empty_batches(way):
    pair = Pair(layers(lambda m, x: c2f(m, dense(m, x))).eval(), way)
    for shape in ((2, 8, 4, 4), (3, 8, 3, 5), (1, 8, 1, 1)):
        pair.check(image(*shape), kernels=True)
    with on_kernels(None, must_launch=False):
        assert pair.ours(image(0, 8, 4, 4)).shape == (0, 8, 4, 4)


@pytest.mark.slow
@pytest.mark.parametrize("function", [c2f, dense, u_net])
def test_backward_copies_no_gradient(function):
    assert copies(Pair(layers(function)), channels_last_image()) == 0


@pytest.mark.slow
@pytest.mark.parametrize("size, copied", [(4, 3), (256, 2)])
def test_parts_on_both_sides_are_copied_apart_only_if_that_repays_the_launch(size, copied):
    pair = Pair(layers(lambda m, x: m.from24(torch.cat([x, m.a(x), x], 1))))
    assert copies(pair, image(2, 8, size, size).contiguous(memory_format=torch.channels_last)) == copied


def cumulative(m, x):
    """Its first map has a norm of its own, one norm has no convolution, and one `cat` has two norms."""
    y = m.a(x)
    y = torch.cat([y, m.b(F.silu(m.n(y)))], 1)
    z = m.from16(m.n16(y)) + F.batch_norm(y, None, None, training=True).relu()[:, 4:12]
    return m.from24(F.leaky_relu(m.n24(torch.cat([y, z], 1)), 0.1))


def two_heads(m, x):
    maps = [m.a(x), m.b(x)]
    first = m.from16(m.n16(torch.cat(maps, 1)).relu())
    return first, m.from24(m.n24(torch.cat([*maps, m.c(x)], 1)).relu())


@pytest.mark.slow
def test_the_norms_of_a_dense_block_measure_each_part_once_and_make_no_pass_in_backward():
    # On a GPU a returned float64 map is channels-first, and a convolution that gives one does no norm's backward.
    pair, x = Pair(layers(lambda m, x: dense_with_norms(m, x).mean((2, 3)))), channels_last_image()
    launches = pair.check(x, kernels=True)
    assert [each.bytes for each in launches if each.name == "welford_kernel"] == [x.nbytes] * 3
    assert not [each for each in launches if each.name in ("batch_norm_backward_kernel", "add_kernel")]
    assert "aten::add" not in tritonops.explain(pair.model, x).left_to_pytorch


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, frozen", [(cumulative, ""), (two_heads, ""), (dense_with_norms, "n16.weight"), (cumulative, "a.")]
)
def test_shared_statistics(function, frozen):
    pair = Pair(layers(function))
    pair.both(
        lambda m: [each.requires_grad_(False) for name, each in m.named_parameters() if frozen and frozen in name]
    )
    pair.check(channels_last_image(), kernels=True)
    pair.check(channels_last_image())  # on a CPU, without kernels
    with torch.no_grad():
        pair.check(channels_last_image(), kernels=True)


@pytest.mark.slow
def test_each_head_has_a_backward_of_its_own():
    pair, x = Pair(layers(two_heads)), channels_last_image()
    for model in (pair.ours, pair.oracle):
        with on_kernels(None, must_launch=model is pair.ours):
            first, second = model(x)
            first.sin().sum().backward(inputs=[model.from16.weight, model.n16.bias])
            second.sin().sum().backward()
    torch.testing.assert_close(*([each.grad for each in m.parameters()] for m in (pair.model, pair.oracle)))


@pytest.mark.slow
def test_a_returned_map_is_neither_repacked_nor_copied_without_need():
    pair = Pair(layers(lambda m, x: (y := m.a(m.b(x)).relu(), m.b(y), m.from16(torch.cat([m.c(y), m.c(x)], 1)))))
    x, found = image(2, 8, 4, 4).requires_grad_(), []
    for model in (pair.ours, pair.oracle):
        with on_kernels(None, must_launch=model is pair.ours):
            y, _, z = model(x)
            found.append((y.stride(), z.stride(), *torch.autograd.grad(z.sin().sum(), [y, x])))
    torch.testing.assert_close(*found)
    with torch.no_grad():
        assert tritonops.explain(pair.model.eval(), x).left_to_pytorch == {"aten::clone": 1}  # of y


@pytest.mark.skipif(DEVICE != "cuda", reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("function", [across_stages, c2f, dense_with_norms])
def test_a_buffer_passes_through_cuda_graphs(function):
    pair = Pair(layers(function), lambda model: tritonops.optimize(model, cuda_graphs=True))
    for _ in range(4):
        pair.check(channels_last_image(), kernels=True)
