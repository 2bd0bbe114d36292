"""Layers as a user of torch treats them: hooks, modes, replacements, pruning, and saving the result."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import tritonops
from tests.harness import DEVICE, on_kernels
from tests.onnx_import.support import assert_same, floats, ints, load, parse, renamed, run, run_onnxruntime, tensor
from tritonops import onnx_import

X = floats(4, 3, 6, 6)
GRAPH = """(float[N, 3, 6, 6] x) => (float[N, 5] y) {{
    [first] c = Conv <pads = [1, 1, 1, 1], kernel_shape = [3, 3]> (x, w)
    [second] n = BatchNormalization (c, s, t, m, v)
    r = Relu (n)  p = GlobalAveragePool (r)  f = Flatten (p)  [third] {head}
}}"""
KEYS = {"w": "conv.weight", "a": "fc.weight", "b": "fc.bias"}
KEYS |= {"s": "bn.weight", "t": "bn.bias", "m": "bn.running_mean", "v": "bn.running_var"}
# As different exporters name things: the names of the tensors, the head's nodes, and where the three layers then are.
STYLES = {
    "named": (KEYS, "y = Gemm <transB = 1> (f, a, b)", ("conv", "bn", "fc")),
    "folded": (
        KEYS | {"w": "onnx::Conv_1", "a": "onnx::MatMul_6"},
        "h = MatMul (f, a)  y = Add (b, h)",
        ("first", "bn", "fc"),
    ),
    "unnamed": ({}, "u = Transpose (a)  y = Gemm (f, u, b)", ("first", "second", "y")),
    "paddle": (
        {name: f"{key.split('.')[0]}.w_{name}" for name, key in KEYS.items()},
        "h = MatMul (f, a)  y = Add (h, b)",
        ("conv", "bn", "fc"),
    ),
}


class Pair:
    """An imported network beside the same one in plain torch."""

    def __init__(self, style, **options):
        names, head, self.keys = STYLES[style]
        layers = [nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Linear(4, 5)]
        between = [("relu", nn.ReLU()), ("pool", nn.AdaptiveAvgPool2d(1)), ("flat", nn.Flatten())]
        self.plain = nn.Sequential(OrderedDict([("conv", layers[0]), ("bn", layers[1]), *between, ("fc", layers[2])]))
        for vector in (layers[1].weight, layers[1].bias, layers[1].running_mean, layers[1].running_var):
            nn.init.uniform_(vector, 0.5, 1.5)
        arrays = {name: self.plain.state_dict()[key].numpy() for name, key in KEYS.items()}
        arrays["a"] = arrays["a"].T if "MatMul" in head else arrays["a"]
        self.file = renamed(parse(GRAPH.format(head=head), **arrays), **names)
        self.model, self.plain = load(self.file, **options), self.plain.to(DEVICE).eval()

    def layers(self, index):
        return self.model.get_submodule(self.keys[index]), self.plain.get_submodule(("conv", "bn", "fc")[index])

    def replace(self, index, make):
        for net, key, old in zip(
            (self.model, self.plain), (self.keys, ("conv", "bn", "fc")), self.layers(index), strict=True
        ):
            torch.manual_seed(1)
            setattr(net, key[index], make(old).to(DEVICE).train(net.training))

    def step(self, x=X):
        for net in (self.model, self.plain):
            net.zero_grad()
            net(tensor(x)).square().mean().backward()
            assert all(p.grad is not None for p in net.parameters() if p.requires_grad), "a parameter is left behind"
            torch.optim.SGD(net.parameters(), 0.1).step()

    def assert_alike(self, folder=None, x=X):
        expected = run(self.plain, x)
        assert_same(run(self.model, x), expected, 1e-4)
        if folder:
            assert_same(saved_results(self.model, folder, x), expected, 1e-4)


def saved_results(module, folder, *inputs):
    onnx_import.save(module, folder / "saved.onnx")
    onnx.checker.check_model(folder / "saved.onnx", full_check=True)
    results = run_onnxruntime(folder / "saved.onnx", *inputs)
    for output, result in zip(onnx.load(folder / "saved.onnx").graph.output, results, strict=True):
        declared = [dim.dim_value or dim.dim_param for dim in output.type.tensor_type.shape.dim]
        assert declared[1:] == list(result.shape[1:]) and declared[0] in ("N", "batch", len(result))
    assert_same(run(folder / "saved.onnx", *inputs), results, 1e-4)
    return results


@pytest.fixture(params=STYLES)
def pair(request):
    return Pair(request.param)


def test_layers_are_torchs_and_keys_are_the_files(pair):
    for index in range(3):
        ours, theirs = pair.layers(index)
        assert (
            isinstance(ours, type(theirs))
            and ours.extra_repr().split(", eps")[0] == theirs.extra_repr().split(", eps")[0]
        )
        assert len(list(ours.parameters())) == len(list(theirs.parameters()))
    assert set(pair.model.state_dict()) == {tensor.name for tensor in pair.file.graph.initializer}
    assert set(dict(pair.model.named_parameters())) <= set(pair.model.state_dict())
    pair.model.load_state_dict(safetensors.torch.load(safetensors.torch.save(pair.model.state_dict())))
    assert len(nn.utils.parameters_to_vector(pair.model.parameters())) == 108 + 8 + 25
    assert "call_layer" not in pair.model.code


@pytest.mark.parametrize("index", range(3))
def test_hooks_see_and_change_values_and_gradients(pair, index):
    seen, handles = [], []
    for layer in pair.layers(index):
        handles.append(layer.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1))
        handles.append(layer.register_forward_hook(lambda layer, inputs, output: seen.append(output) or 2 * output))
        if index:
            handles.append(layer.register_full_backward_hook(lambda layer, dx, dy: seen.append(dx[0])))
    pair.step()
    assert len(seen) == (4 if index else 2)
    torch.testing.assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :], rtol=1e-4, atol=1e-4)
    with pytest.raises(onnx_import.OnnxError, match=f"{pair.keys[index]!r}.*hook"):
        onnx_import.save(pair.model, "never written")
    for handle in handles:
        handle.remove()
    pair.assert_alike()
    assert "call_layer" not in pair.model.code


def test_a_new_head_trains_on_the_kernels_and_the_rest_stays_fused(pair, tmp_path):
    pair.replace(2, lambda old: nn.Linear(old.in_features, 2))
    pair.model = pickle.loads(pickle.dumps(pair.model))
    with on_kernels(target=None):
        pair.step()
    pair.assert_alike(tmp_path)
    assert ("conv", "batch_norm", "relu") in [entry.steps for entry in tritonops.explain(pair.model, tensor(X)).fused]


@pytest.mark.parametrize(
    ("index", "make"),
    [
        (2, nn.Identity),
        (2, lambda: nn.Linear(4, 3, bias=False)),
        (2, lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 2))),
        (2, lambda: nn.Sequential(nn.LayerNorm(4), nn.SiLU(), nn.LeakyReLU(0.3), nn.Linear(4, 2), nn.Softmax(1))),
        (0, lambda: nn.Conv2d(3, 4, (2, 3), padding="same", dilation=(3, 2))),
        (0, lambda: nn.ConvTranspose2d(3, 4, 3, stride=2, padding=1, output_padding=1)),
        (0, lambda: tritonops.nn.Conv2d(3, 4, 2, stride=2, padding=((1, 0), (0, 2)))),
        (1, lambda: nn.InstanceNorm2d(4)),
        (1, lambda: nn.BatchNorm2d(4, eps=0.1, affine=False)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_other_replacements_run_and_save(index, make, tmp_path):
    pair = Pair("folded")
    pair.replace(index, lambda old: make())
    pair.step()
    pair.assert_alike(tmp_path)


def test_a_stem_for_other_channels_changes_the_input(tmp_path):
    pair = Pair("named")
    pair.replace(0, lambda old: nn.Conv2d(1, 4, 3))
    pair.assert_alike(tmp_path, X[:, :1])


def test_parameters_of_another_size_and_changed_settings(pair, tmp_path):
    for layer in pair.layers(2):
        axis = int(getattr(layer, "fan_in_fan_out", False))
        layer.weight, layer.bias = (
            nn.Parameter(layer.weight.narrow(axis, 0, 3).clone()),
            nn.Parameter(layer.bias[:3].clone()),
        )
    pair.assert_alike(tmp_path)
    for layer in pair.layers(0):
        layer.weight = nn.Parameter(layer.weight[:, :, :2].clone())
    pair.assert_alike(tmp_path)
    assert "call_layer" not in pair.model.code
    for conv, norm in zip(pair.layers(0), pair.layers(1), strict=True):
        conv.stride, conv.bias, norm.eps = (2, 1), nn.Parameter(tensor(floats(4))), 0.5
    pair.step()
    pair.assert_alike(tmp_path)


def test_what_save_cannot_express_is_refused_by_name(tmp_path):
    for index, make, message in [
        (2, LowRank, "'fc', a LowRank, .* forward of its own"),
        (2, lambda old: nn.Sequential(old, nn.Mish()), "'fc.1', a Mish"),
        (0, lambda old: nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), "'conv', a Conv2d.*reflect"),
        (1, lambda old: nn.GroupNorm(2, 4), "'bn'.*needs opset 21"),
        (0, lambda old: nn.Conv2d(3, 6, 3), "'second'.* 6 channels"),
        (2, lambda old: nn.Linear(7, 2), "'third'.* 4 channels"),
    ]:
        pair = Pair("named")
        pair.replace(index, make)
        with pytest.raises(onnx_import.OnnxError, match=message):
            onnx_import.save(pair.model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

    def merged(self):
        self.base.weight.data += self.up.weight @ self.down.weight
        return self.base


def test_a_low_rank_adapter_trains_merges_and_saves(pair, tmp_path):
    pair.replace(2, LowRank)
    pair.model = copy.deepcopy(pair.model)
    pair.step()
    pair.assert_alike()
    pair.replace(2, LowRank.merged)
    pair.assert_alike(tmp_path)


@pytest.mark.parametrize(
    "change", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), parametrizations.weight_norm]
)
def test_computed_weights_train_and_save(pair, change, tmp_path):
    for layer in pair.layers(0):
        change(layer)
    for net in (pair.model, pair.plain) * 2:
        net.zero_grad()
        net(tensor(X)).square().mean().backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
    assert_same(saved_results(pair.model, tmp_path, X), run(pair.plain, X), 1e-4)
    for layer in filter(prune.is_pruned, pair.layers(0)):
        prune.remove(layer, "weight")
        assert set(pair.model.state_dict()) == {tensor.name for tensor in pair.file.graph.initializer}
    pair.assert_alike(tmp_path)


def test_batch_norm_is_frozen_measured_and_synchronized(pair, tmp_path):
    for net, norm in zip((pair.model, pair.plain), pair.layers(1), strict=True):
        net.train()
        norm.eval().requires_grad_(False)
    pair.step()
    pair.assert_alike()
    assert "call_layer" not in pair.model.code
    for net in (pair.model, pair.plain):
        torch.optim.swa_utils.update_bn([tensor(X), tensor(2 * X + 1)], net.eval())
    pair.layers(1)[1].running_var *= 143 / 144  # ONNX's is biased
    pair.assert_alike(tmp_path)
    for convert in (tritonops.nn.SyncBatchNorm, nn.SyncBatchNorm):
        converted = convert.convert_sync_batchnorm(copy.deepcopy(pair.model)).double().float().eval()
        assert type(converted.get_submodule(pair.keys[1])) is convert
        assert len(list(converted.parameters())) == 5
        assert_same(saved_results(converted, tmp_path, X), run(pair.plain, X), 1e-4)


def test_an_edited_model_compiles_exports_and_follows_its_dtype():
    pair = Pair("folded")
    pair.replace(2, lambda old: nn.Linear(4, 2))
    for layer in pair.layers(0):
        layer.register_forward_hook(lambda layer, inputs, output: 2 * output)
    compiled = torch.compile(copy.deepcopy(pair.model), fullgraph=True, backend="eager")
    exported = torch.export.export(copy.deepcopy(pair.model), (tensor(X),)).module()
    for module in (compiled, exported, pair.model):
        assert_same(run(module, X), run(pair.plain, X), 1e-4)
    assert_same(run(pair.model.double(), X.astype(float)), run(pair.plain.double(), X.astype(float)), 1e-6)


def test_a_weight_that_others_read_stays_when_its_layer_goes(tmp_path):
    text = """(int64[N, 2] x) => (float[N, 2, 6] y) {
        e = Gather (table, x)  h = MatMul (e, w)  a = Add (h, b)  same = Identity (b)  g = MatMul (a, w2)
        k = Add (g, same)  tied = Transpose (table)  [head] y = MatMul (k, tied)
    }"""
    model = parse(text, table=floats(6, 3), w=floats(3, 3), w2=floats(3, 3, seed=1), b=floats(3))
    module, x = load(renamed(model, table="embed.weight", b="one.bias", same="two.bias")), ints(0, 5)[None]
    module.embed, module.one = nn.Embedding(9, 3).to(DEVICE), nn.Linear(3, 3).to(DEVICE)
    expected = (module.one(module.embed(tensor(x))) @ tensor(floats(3, 3, seed=1)) + tensor(floats(3))) @ tensor(
        floats(6, 3)
    ).T
    assert_same(run(copy.deepcopy(module), x), [expected.detach().cpu().numpy()])
    assert_same(saved_results(module, tmp_path, x), [expected.detach().cpu().numpy()])


@pytest.mark.parametrize(
    ("node", "shapes", "kind"),
    [
        ('Conv <auto_pad = "SAME_LOWER", strides = [2], group = 2> (x, w, b)', [(4, 2, 2), (4,)], nn.Conv1d),
        (
            "ConvTranspose <pads = [1, 0], strides = [2], output_padding = [1]> (x, w, b)",
            [(4, 3, 2), (3,)],
            nn.ConvTranspose1d,
        ),
        ("InstanceNormalization <epsilon = 0.1> (x, w, b)", [(4,), (4,)], nn.InstanceNorm1d),
        ("GroupNormalization <num_groups = 2> (x, w, b)", [(4,), (4,)], nn.GroupNorm),
        ("LayerNormalization <axis = 1> (x, w, b)", [(4, 5), (4, 5)], nn.LayerNorm),
        ("RMSNormalization (x, w)", [(5,), (5,)], nn.RMSNorm),
        ("Gemm <alpha = 2.0, beta = 3.0> (flat, w, b)", [(20, 3), (3,)], nn.Linear),
        ("Gemm <transB = 1> (flat, w, b)", [(3, 20), (1, 3)], nn.Linear),
    ],
)
def test_each_kind_of_layer_computes_its_node(node, shapes, kind):
    text = f"(float[2, 4, 5] x) => (float[] y) {{ flat = Flatten (x)  y = {node} }}"
    model = renamed(parse(text, 23, w=floats(*shapes[0]), b=floats(*shapes[1])), w="layer.weight", b="layer.bias")
    module, seen = load(model), []
    module.layer.register_forward_hook(lambda layer, inputs, output: seen.append(output))
    assert_same(run(module, floats(2, 4, 5)), run_onnxruntime(model, floats(2, 4, 5)))
    assert isinstance(module.layer, kind) and len(seen) == 1


def test_the_zeros_for_a_missing_bias_are_no_bias(tmp_path):
    nodes = "n = Shape <end = 1> (w)  zeros = Expand (zero, n)  [conv] y = Conv (x, w, zeros)"
    module = load(
        parse(f"(float[N, 2, 4] x) => (float[N, 3, 4] y) {{ {nodes} }}", w=floats(3, 2, 1), zero=0 * floats(1))
    )
    assert module.conv.bias is None
    module.conv.weight, x = nn.Parameter(tensor(floats(5, 2, 1))), floats(1, 2, 4)
    for results in (run(module, x), saved_results(module, tmp_path, x)):
        assert_same(results, [floats(5, 2, 1)[..., 0] @ x])


@pytest.mark.parametrize(
    ("batch", "shape"),
    [
        (1, "to = Identity (one)"),
        ("N", "to = Identity (any)"),
        ("N", "n = Shape <end = 1> (x)  to = Concat <axis = 0> (n, width)"),
    ],
)
def test_a_reshape_behind_a_new_head_follows_its_width(batch, shape, tmp_path):
    nodes = f"[head] c = Conv (x, w)  p = GlobalAveragePool (c)  {shape}  r = Reshape (p, to)  y = Reshape (r, to)"
    sizes = {"one": ints(1, 6), "any": ints(-1, 6), "width": ints(6)}
    model = parse(f"(float[{batch}, 2, 4] x) => (float[{batch}, 6] y) {{ {nodes} }}", w=floats(6, 2, 1), **sizes)
    module, x = load(model, dynamic_batch=True), floats(2, 2, 4)
    module.head = nn.Conv1d(2, 3, 1).to(DEVICE)
    expected = run(module.head, x)[0].mean(2)
    assert_same(run(module, x), [expected])
    assert_same(saved_results(module, tmp_path, x), [expected])


def test_a_reshape_that_splits_the_old_width_is_refused(tmp_path):
    text = "(float[1, 2, 4] x) => (float[1, 2, 3, 4] y) { [head] c = Conv (x, w)  [split] y = Reshape (c, to) }"
    module = load(parse(text, w=floats(6, 2, 1), to=ints(1, 2, 3, 4)))
    module.head = nn.Conv1d(2, 8, 1).to(DEVICE)
    for action in (lambda: run(module, floats(1, 2, 4)), lambda: onnx_import.save(module, tmp_path / "model.onnx")):
        with pytest.raises(onnx_import.OnnxError, match="split"):
            action()


def test_a_layer_in_a_loop_is_called_at_each_step_and_saved(tmp_path):
    model = parse(
        """(float[2, 3] x) => (float[2, 3] y) {
            y = Loop (count, , x) <body = step (int64 i, bool go, float[2, 3] h) => (bool on, float[2, 3] g) {
                on = Identity (go)  [cell] g = MatMul (h, w)
            }>
        }""",
        count=ints(3)[0],
        w=floats(3, 3),
    )
    module, x = load(model), floats(2, 3)
    module.cell = cell = nn.Linear(3, 3).to(DEVICE)
    onnx_import.save(module, tmp_path / "saved.onnx")
    for results in (run(module, x), run_onnxruntime(tmp_path / "saved.onnx", x)):
        assert_same(results, run(nn.Sequential(cell, cell, cell), x))


def test_a_group_of_layers_says_that_it_is_never_called():
    model = renamed(Pair("named").file, **{"fc.weight": "head.1.weight", "fc.bias": "head.1.bias"})
    module = load(model)
    with pytest.warns(UserWarning, match="hooks never run"):
        module.head.register_forward_hook(print)
    with pytest.raises(onnx_import.OnnxError, match=r"'head' is no layer.*head\.1"):
        module.head = nn.Linear(4, 2)
    module.head[-1] = nn.Linear(4, 2).to(DEVICE)
    assert run(module, X)[0].shape == (4, 2)
    with pytest.warns(UserWarning, match="not its forward"):
        module.head = nn.Sequential(nn.Dropout(), nn.Linear(4, 3)).to(DEVICE)
    assert run(module, X)[0].shape == (4, 3)


def test_a_sequential_model_is_indexed():
    module = load(renamed(Pair("named").file, **{"fc.weight": "5.weight", "fc.bias": "5.bias"}))
    module[-1] = nn.Linear(module[5].in_features, 2).to(DEVICE)
    assert run(module, X)[0].shape == (4, 2)


NO_LAYERS = {
    "fused": 'y = com.microsoft.FusedGemm <activation = "Relu"> (x, w, b)',
    "cast": "wide = Cast <to = 1> (w)  y = Gemm (x, wide, b)",
    "fake quantized": "q = QuantizeLinear (w, step)  d = DequantizeLinear (q, step)  y = Gemm (x, d, b)",
    "integer matrix": "d = DequantizeLinear (integers, step)  h = MatMul (x, d)  y = Add (h, b)",
}


def no_layer(kind):
    arrays = {"w": floats(3, 3), "b": floats(3), "step": np.float32(0.1), "integers": np.eye(3, dtype=np.int8)}
    model = parse(f"(float[N, 3] x) => (float[N, 3] y) {{ {NO_LAYERS[kind]} }}", **arrays)
    model.opset_import.add(domain="com.microsoft", version=1)
    return load(renamed(model, w="head.fc.weight", b="head.fc.bias"))


@pytest.mark.parametrize("kind", NO_LAYERS)
def test_what_only_looks_like_a_layer_is_not_replaced_by_one(kind):
    module, x = no_layer(kind), floats(2, 3)
    before = run(module, x)
    for owner, name, new in (
        (module.head, "fc", nn.Linear(3, 3)),
        (module, "head", nn.ModuleDict({"fc": nn.Linear(3, 3)})),
    ):
        with pytest.raises(onnx_import.OnnxError, match=r"fc' is no layer.*Linear in its place would never be called"):
            setattr(owner, name, new)
    assert_same(run(module, x), before, 0)


@pytest.mark.filterwarnings("error")
def test_what_only_looks_like_a_layer_takes_pruning_and_new_parameters(tmp_path):
    module, x = no_layer("fused"), floats(2, 3)
    prune.remove(prune.l1_unstructured(module.head.fc, "weight", 0.5), "weight")
    nn.utils.parametrize.remove_parametrizations(parametrizations.weight_norm(module.head.fc), "weight")
    module.head.fc.weight, module.head.fc.bias = nn.Parameter(tensor(floats(3, 5))), nn.Parameter(tensor(floats(5)))
    for results in (run(module, x), saved_results(module, tmp_path, x)):
        assert_same(results, [np.maximum(x @ floats(3, 5) + floats(5), 0)])


def test_what_the_graph_never_reads_is_warned_of():
    module, quantized = Pair("folded").model, no_layer("integer matrix").head.fc
    for owner, name, value, hint in [
        (module, "maxpool", nn.Identity(), r".*\['fc', 'bn', 'first'\]"),
        (quantized, "weight", nn.Parameter(torch.ones(3, 3)), ""),
        (quantized, "stride", 2, ""),
    ]:
        with pytest.warns(UserWarning, match=f"no {name!r} here.*no effect{hint}"):
            setattr(owner, name, value)
    with pytest.warns(UserWarning, match="no 'softmax' here"):
        module.add_module("softmax", nn.Softmax(1))


@pytest.mark.filterwarnings("error")
def test_what_is_removed_leaves_no_parameter_behind(tmp_path):
    pair = Pair("folded")
    del pair.model.fc
    pair.model.fc = copy.deepcopy(pair.plain.fc)
    pair.step()
    pair = Pair("unnamed")
    for layer in pair.layers(2):
        layer.bias = None
    pair.step()
    pair.assert_alike(tmp_path)


def test_a_batch_norm_that_is_no_layer_refuses_a_mode_of_its_own():
    text = "(float[N, 3] x) => (float[N, 3] y) { c = Cast <to = 1> (s)  y = BatchNormalization (x, c, t, m, v) }"
    model = parse(text, **{name: floats(3, seed=seed) ** 2 for seed, name in enumerate("stmv")})
    module = load(renamed(model, **KEYS)).train()
    run(module, floats(2, 3))
    module.bn.eval()
    with pytest.raises(onnx_import.OnnxError, match=r"'bn' is no layer.*mode of its own"):
        run(module, floats(2, 3))


def test_a_layer_norm_whose_weight_is_broadcast_is_no_layer():
    model = parse("(float[2, 4, 5] x) => (float[] y) { y = LayerNormalization <axis = 1> (x, w) }", w=floats(5))
    assert not any(isinstance(part, nn.LayerNorm) for part in load(model).modules())


def test_dropout_follows_a_mode_that_is_restored_as_lightning_does():
    module = load(parse("(float[N] x) => (float[N] y) { y = Dropout (x) }")).eval()
    for part in module.modules():
        part.training = True
    assert not run(module, np.ones(100, np.float32))[0].all()


def test_outputs_cut_the_graph(tmp_path):
    pair = Pair("named", outputs=["f", "c"])
    expected = [*run(pair.plain[:-1], X), *run(pair.plain.conv, X)]
    assert pair.model.output_names == ("f", "c") and not hasattr(pair.model, "fc")
    assert_same(run(pair.model, X), expected)
    assert_same(saved_results(copy.deepcopy(pair.model), tmp_path, X), expected)


def test_a_cut_drops_the_inputs_and_unsupported_nodes_behind_it():
    model = parse("(float[2] a, float[2] b) => (float[2] y) { [negate] h = Neg (a)  y = local.Unknown (h, b) }")
    assert_same(run(load(model, outputs=["h"]), floats(2)), [-floats(2)])
    for outputs, message in [(["negate"], r"did you mean one of \['h'\]"), ([], "at least one"), (["h", "h"], "once")]:
        with pytest.raises(onnx_import.OnnxError, match=message):
            load(model, outputs=outputs)
    with pytest.raises(TypeError, match="list of names"):
        load(model, outputs="h")


def test_training_in_float16_warns():
    with pytest.warns(UserWarning, match="dtype=torch.float32.*autocast"):
        Pair("named", dtype=torch.float16).model.train()


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("[head] c = Conv (x, w)  r = Reshape (b, to)  y = Add (c, r)", (4,)),
        ("[head] c = Conv (x, w)  i = Identity (c)  y = Add (b, i)", (1, 4, 1, 1)),
        ("[head] c = Conv (x, w)  y = Sum (c, b)", (4, 1, 1)),
        ("[head] c = Conv (x, w)  s = Shape (c)  e = Expand (b, s)  y = Add (c, e)", (4, 1, 1)),
        ("[head] c = Conv (x, w)  e = Expand (b, to)  y = Add (e, c)", (4, 1, 1)),
        ("[head] c = Conv (x, w)  f = Cast <to = 1> (half)  y = Add (c, f)", (4, 1, 1)),
        ("[head] c = Conv (x, w)  f = CastLike (half, c)  r = Reshape (f, to)  y = Add (c, r)", (4,)),
        ("[head] c = ConvTranspose (x, w)  u = Unsqueeze (b, ends)  y = Add (c, u)", (4,)),
        ("[head] c = Conv (x, w)  t = Transpose <perm = [0, 2, 3, 1]> (c)  a = Add (t, b)"
         "  y = Transpose <perm = [0, 3, 1, 2]> (a)", (4,)),
    ],
)  # fmt: skip
def test_a_layer_includes_the_add_of_its_bias(nodes, shape, tmp_path):
    arrays = {"w": floats(4, 4, 1, 1), "b": floats(*shape), "to": ints(1, 4, 1, 1), "ends": ints(1, 2)}
    arrays |= {"half": arrays.pop("b").astype("float16")} if "half" in nodes else {}
    model, x = parse(f"(float[N, 4, 4, 4] x) => (float[N, 4, 4, 4] y) {{ {nodes} }}", **arrays), floats(2, 4, 4, 4)
    module = load(model)
    with on_kernels(target=None):
        assert_same(run(module, x), run_onnxruntime(model, x))
    for bias in (module.head.bias, nn.Parameter(tensor(floats(4, seed=1)).half().float())):
        module.head.bias = bias
        for results in (run(module, x), saved_results(module, tmp_path, x)):
            assert_same(results, run(module.head, x))
    module.head = nn.Conv2d(4, 3, 1).to(DEVICE)
    assert list(module.state_dict()) == ["head.weight", "head.bias"]
    for results in (run(module, x), saved_results(module, tmp_path, x)):
        assert_same(results, run(module.head, x))


@pytest.mark.parametrize("product", ["MatMul (x, w)", "Gemm (x, w)"])
@pytest.mark.parametrize(
    ("addition", "width"),
    [
        ("i = Identity (p)  y = Add (i, b)", 1),
        ("f = Cast <to = 1> (b)  y = Add (p, f)", 2),
        ("n = Shape <end = 1> (x)  s = Concat <axis = 0> (n, five)  e = Expand (b, s)  y = Add (p, e)", 5),
    ],
)
def test_a_linear_layer_includes_a_bias_that_is_added_later(product, addition, width, tmp_path):
    text = f"(float[N, 3] x) => (float[N, {width}] y) {{ [head] p = {product}  {addition} }}"
    module, x = load(parse(text, w=floats(3, width), b=floats(width), five=ints(5))), floats(2, 3)
    module.head = nn.Linear(3, 2).to(DEVICE)
    for results in (run(module, x), saved_results(module, tmp_path, x)):
        assert_same(results, run(module.head, x))


def test_what_is_added_along_another_axis_is_no_bias():
    text = "(float[N, 4, 4] x) => (float[N, 4, 4] y) { [head] c = Conv (x, w)  y = Add (c, b) }"
    assert load(parse(text, w=floats(4, 4, 1), b=floats(4))).head.bias is None


def test_what_is_expanded_beyond_the_product_is_no_bias():
    text = "(float[1, 3] x) => (float[5, 2] y) { [head] p = MatMul (x, w)  e = Expand (b, to)  y = Add (p, e) }"
    assert load(parse(text, w=floats(3, 2), b=floats(2), to=ints(5, 2))).head.bias is None


def test_a_bias_that_the_file_rounds_is_rounded():
    nodes = "c = Conv (x, w)  h = Cast <to = 10> (b)  f = Cast <to = 1> (h)  y = Add (c, f)"
    b, x = 1000 + floats(2, 1), np.zeros((1, 3, 1), np.float32)
    module = load(parse(f"(float[1, 3, 1] x) => (float[1, 2, 1] y) {{ {nodes} }}", w=floats(2, 3, 1), b=b))
    torch.testing.assert_close(module(tensor(x))[0], tensor(b).half().float())


@pytest.mark.parametrize("is_replaced", [False, True])
def test_what_was_stored_when_an_expanded_bias_was_no_part_of_its_layer_gives_the_same(is_replaced, monkeypatch):
    text = "(float[N, 4, 4] x) => (float[N, 4, 4] y) { [head] c = Conv (x, w)  e = Expand (b, to)  y = Add (c, e) }"
    model, x = parse(text, w=floats(4, 4, 1), b=floats(4, 1), to=ints(4, 4)), floats(2, 4, 4)
    new = load(model)
    monkeypatch.setattr("tritonops.onnx_import.module.VERSION", 2)
    old = load(model)
    assert old.head.bias is None and new.head.bias is not None
    for module in (old, new) if is_replaced else ():
        module.head = nn.Conv1d(4, 4, 1).to(DEVICE)
    new.load_state_dict(old.state_dict())
    for module in (new, pickle.loads(pickle.dumps(old))):
        assert_same(run(module, x), run(old, x))


def test_a_stem_behind_other_layouts_changes_the_input_and_repr(tmp_path):
    nodes = """s = Mul (x, half)  u = Unsqueeze (s, one)  t = Transpose <perm = [0, 3, 1, 2]> (u)
               [stem] y = Conv (t, w)"""
    arrays = {"w": floats(4, 3, 1, 2), "half": np.float32(0.5), "one": ints(1)}
    module, x = load(parse(f"(float[N, 5, 3] x) => (float[N, 4, 1, 4] y) {{ {nodes} }}", **arrays)), floats(2, 5, 7)
    assert repr(module) == "OnnxModule('x': float[N, 5, 3] -> 'y': float[N, 4, 1, 4])"
    module.stem = nn.Conv2d(7, 2, 1).to(DEVICE)
    for results in (run(module, x), saved_results(module, tmp_path, x)):
        assert_same(results, run(module.stem, x.transpose(0, 2, 1)[:, :, None] / 2))
    assert repr(module) == "OnnxModule('x': float[N, 5, 7] -> 'y': float[N, 2, 1, 5])"
    module.stem = nn.Sequential(module.stem, nn.Mish())
    assert repr(module).endswith("'y': float)")
