"""Each lowering against PyTorch, with nothing left to it."""

import pytest

from kernelpro.compiler.lower.pointwise import FUNCTIONS

TF32 = 3e-3
MATRIX, CUBE = "R(9, 21), R(9, 21)", "R(5, 9, 12), R(5, 9, 12)"
WHOLE = "I(-50, 50, (9, 21)), I(1, 9, (9, 21)) * (I(0, 2, (9, 21)) * 2 - 1)"
ACTIVATIONS = "relu relu6 leaky_relu silu gelu mish softplus elu selu celu hardsigmoid hardswish hardtanh logsigmoid"
ACTIVATIONS += " softsign tanhshrink hardshrink softshrink"
ODD = "torch.tensor([[float('nan'), 1, 2], [float('inf'), 0, -1], [-float('inf')] * 3, [3, 3, -float('inf')]])"

CASES = {
    "functions": (", ".join(f"torch.{name}(x)" for name in FUNCTIONS.split()), "torch.rand(9, 21) * 0.9 + 0.05"),
    "activations": (", ".join(f"F.{name}(3 * x)" for name in ACTIVATIONS.split()), MATRIX),
    "tanh gelu": ("F.gelu(4 * x, approximate='tanh'), F.softplus(x, 2, 1), F.threshold(x, 0.1, 5)", MATRIX),
    "rounding": ("(9 * x).round(), x.floor(), x.ceil(), x.trunc(), x.sign(), x % y, x.fmod(y), x // y", MATRIX),
    "powers": ("x**2, x**3, x.abs() ** 0.5, x.abs() ** 1.7, 2**x, x.abs() ** y, torch.atan2(x, y), 1 / x", MATRIX),
    "selection": ("torch.where(x > y, x, 0.5), x.masked_fill(y < 0, -3), x.clamp(-y.abs(), y.abs())", MATRIX),
    "mixing": ("x.lerp(y, 0.3), x.addcmul(x, y, value=2), torch.add(x, y, alpha=3), 1 - x, x.max(y)", MATRIX),
    "integers": ("x // y, x % y, x.div(y, rounding_mode='trunc'), x / y, x >> 1, x & 7, ~x ^ y, x.abs()", WHOLE),
    "booleans": ("(x > 0) | (y > 0), ~(x > y), (x > 0).sum(1), (x > 40).any(0), (x > -49).all(), (x > 0) * y", WHOLE),
    "casts": (
        "x.half(), x.bfloat16().float(), (9 * x).int(), x.bool(), x.double() * 0.1, "
        "x.clamp(-57344, 57344).to(torch.float8_e5m2)",
        MATRIX,
    ),
    "odd values": (
        "x.relu(), x.amax(1), x.min(1).values, x.argmax(1), x.softmax(1), x.logsumexp(1), x.nan_to_num()",
        ODD,
    ),
    "reshapes": ("x.permute(2, 0, 1).reshape(-1, 9) + 1, x.view(5, 9, 3, 4).transpose(1, 2).flatten(1) * 2", CUBE),
    "slices": ("x[1:, ::2, -5:] + y[:-1, ::2, :5], x[2] * y[-1], x[..., 1::2] - x[..., ::2], x[:, None, 3] + 1", CUBE),
    "splits": (
        "a, b, c = x.chunk(3, -1); d, e = y.split([2, 7], 1); a * b + c, d + 1, e.sum(1), sum(x.unbind(0))",
        CUBE,
    ),
    "uneven chunks": ("a, b = x.chunk(2, 1); a.sum(1) + b.sum(1)", CUBE),
    "joins": (
        "torch.cat([x, y[:, :4], x[:, :1]], 1), torch.stack([x, -y], -1), F.pad(x, (2, -1, 0, 3), value=7)",
        CUBE,
    ),
    "moves": ("x.flip(0, 2), x.roll((2, -3), (1, 2)), x.repeat(1, 2, 1), x.repeat_interleave(3, 1), x.tril(2)", CUBE),
    "a stated size": ("x.repeat_interleave(3, 1, output_size=3 * x.shape[1])", CUBE),
    "scatters": ("x.slice_scatter(y[:, 1::2], 1, 1, None, 2), x.select_scatter(y[0], 0, -1)", CUBE),
    "images": (
        "F.interpolate(x, scale_factor=2), F.pixel_shuffle(x, 2), F.glu(x, 1), F.prelu(x, y), x[0, 0] @ torch.eye(6), "
        "*(F.pad(x, (2, 1, 0, 3), mode) for mode in ('reflect', 'replicate', 'circular'))",
        "R(2, 8, 5, 6), R(8)",
    ),
    "resizing": (
        "F.interpolate(x, y.shape), F.interpolate(x, (4, 9), mode='bilinear', align_corners=True), "
        "F.interpolate(x, scale_factor=2, mode='bilinear'), F.interpolate(x[0], 4, mode='linear'), "
        "F.interpolate(x[None], (3, 1, 7), mode='trilinear'), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 4)",
        "R(2, 8, 10, 6), R(26, 14)",
    ),
    "neighbours": ("x.diff(dim=1), torch.linalg.cross(x[..., :3], y[:1, :, 3:6]), x.logaddexp(y * 50)", CUBE),
    "pairs of rows": ("F.cosine_similarity(x[:, None], y[None], -1), x.logaddexp(x - math.inf)", MATRIX),
    "windows as views": ("x.unfold(2, 3, 2).sum(-1), x.movedim(0, 2) * 2, x[0, :, :9].diagonal() + 1", CUBE),
    "creation": ("x + torch.arange(21), torch.full_like(x, 2) * torch.ones(9, 1), x * torch.tensor(3.0)", MATRIX),
    "gathers": (
        "x[y], x[:, y], x[y, y], x.gather(1, y.abs()), x.index_select(1, y[0].abs()), F.embedding(y.abs(), x)",
        "R(9, 21), I(-8, 9, (4, 5))",
    ),
    "indices apart": ("x[y, :, y], F.one_hot(y, 11)", "R(5, 9, 12), I(0, 5, (4, 2))"),
    "sums": ("x.sum(), x.sum(0), x.mean((0, 2), keepdim=True), x.prod(1), x.amin((1, 2)), x.max(), x.norm(1, 1)", CUBE),
    "extremes": ("x.round().max(1), x.round().argmin(2), x.argmax(), x.norm(dim=-1), F.normalize(x, dim=1)", CUBE),
    "moments": ("x.var(1), (x + 100).std((0, 1), correction=0), torch.var_mean(x, 2, keepdim=True)", CUBE),
    "softmaxes": ("x.softmax(0), (50 * x).log_softmax(-1), x.logsumexp((1, 2)), F.cosine_similarity(x, y)", CUBE),
    "scans": ("x.cumsum(1), x.cumprod(-1), x.flip(2).cumsum(2).flip(2), (x > 0).cumsum(0)", CUBE),
    "unit axes": ("x.sum(1), x.softmax(1), x.var(1, correction=0), x.argmax(1), x.squeeze() + 1", "R(9, 1, 12)"),
    "norms": (
        "F.layer_norm(x, (9, 12), y[0], y[1]), F.rms_norm(x, (12,)), F.group_norm(x, 3), F.instance_norm(x)",
        CUBE,
    ),
    "losses": (
        "F.mse_loss(x, y), F.l1_loss(x, y), F.huber_loss(x, y), F.smooth_l1_loss(x, y, reduction='sum')",
        MATRIX,
    ),
    "likelihoods": (
        "F.binary_cross_entropy_with_logits(x, y.sigmoid()), F.cross_entropy(x, y.softmax(1)), "
        "F.kl_div(x.log_softmax(1), y.softmax(1), reduction='batchmean')",
        MATRIX,
    ),
    "class losses": (
        "F.cross_entropy(x, y, ignore_index=2, label_smoothing=0.1), F.cross_entropy(x, y, z, reduction='none'), "
        "F.nll_loss(x, y, z)",
        "R(9, 5, 3), I(0, 5, (9, 3)), torch.rand(5)",
    ),
    "pools": (
        "F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True), F.max_pool1d(x[0], 3, 1, dilation=2), "
        "F.avg_pool2d(x, 3, 1, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), F.avg_pool2d(x, 4), "
        "F.avg_pool3d(x, 2), F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 4))",
        "R(2, 5, 9, 12)",
    ),
    "matmuls": (
        "x @ y.mT, x[0] @ y[0, 0], x[0, 0] @ y.mT, torch.addmm(x[0, :, :1], x[0], y[0].T, beta=2, alpha=3)",
        CUBE,
    ),
    "einsums": (
        "torch.einsum('bik,bjk->bji', x, y), torch.einsum('...i,...i->...', x, y), torch.outer(x[0, 0], y[0, 0]), "
        "torch.einsum('bik,bjk,cjl->bil', x, y, x)",
        CUBE,
    ),
    "writes through views": (
        "w = x * 2; w[:, 1::2] += 1; w[2] = y[0]; w.transpose(0, 1).mul_(3); w[w > 2] = 0; w",
        CUBE,
    ),
    "a view sees a later write": ("w = x + 1; v = w[1]; w.relu_(); v * 2, w", CUBE),
    "arguments in place": ("old = x.clone(); x.mul_(2).add_(y); y.copy_(old.flip(0)); x", CUBE),
}


@pytest.mark.parametrize("name", CASES)
def test_op_matches_pytorch(compile_op, name):
    compiled = compile_op(*CASES[name])
    assert set(compiled.library_calls) <= {"copy_"}
    compiled.check()


LAYERS = {
    "nn.Conv1d(5, 7, 3, 2, 2, 2)": "R(2, 5, 19)",
    "nn.Conv2d(18, 20, (3, 2), padding=(1, 0))": "R(2, 18, 7, 6)",
    "nn.Conv2d(6, 12, 3, padding='same', groups=3)": "R(2, 6, 7, 6)",
    "nn.Conv2d(6, 12, 3, 2, 1, groups=6)": "R(2, 6, 7, 9)",
    "nn.Conv3d(3, 9, 2, bias=False)": "R(2, 3, 4, 5, 6)",
    "nn.ConvTranspose1d(17, 9, 5, 4, 1, 2, dilation=2)": "R(2, 17, 9)",
    "nn.ConvTranspose1d(3, 9, 2, 3)": "R(2, 3, 9)",
    "nn.ConvTranspose2d(32, 18, (3, 4), (2, 3), 1, groups=2, dilation=(1, 2))": "R(2, 32, 4, 5)",
    "nn.ConvTranspose2d(4, 4, 3, 2, groups=4)": "R(2, 4, 4, 5)",
    "nn.ConvTranspose3d(3, 9, 3, 2, 1, 1)": "R(2, 3, 3, 4, 3)",
    "nn.BatchNorm2d(6)": "R(3, 6, 4, 5) + 3",
    "nn.BatchNorm1d(6).eval()": "R(9, 6)",
    "nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0)": "R(9, 2, 16)",
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_matches_pytorch(compile_op, layer):
    compiled = compile_op("self.layer(x)", LAYERS[layer], layer)
    assert compiled.library_calls == ()
    compiled.check(tolerance=TF32 if "Conv" in layer else 2e-5)


def test_ops_without_a_lowering_stay_in_pytorch(compile_op):
    compiled = compile_op("v, i = (x * 2).cummax(-1); torch.linalg.inv(y).sum() + v.exp(), i", "R(9, 21), R(4, 4)")
    assert set(compiled.library_calls) == {"cummax", "linalg_inv"}
    compiled.check()


def test_a_library_op_in_place_does_not_change_what_was_read_before_it(compile_op):
    compiled = compile_op("a = x + 1; x.erfinv_(); x[2:4] = 0.5; a * x", "torch.rand(9, 21) * 0.9")
    compiled.check()


def test_a_recurrent_layer_is_called_whole(compile_op):
    compiled = compile_op(
        "out, (h, c) = self.layer(x); out[-1].tanh() + h[0]", "R(5, 3, 9)", "nn.LSTM(9, 11, proj_size=5)"
    )
    assert compiled.library_calls == ("lstm",)
    compiled.check()


def test_a_view_with_no_lowering_stays_in_pytorch(compile_op):
    compiled = compile_op("torch.view_as_complex(x * 2).abs() + (x + 1).view(torch.int32)[..., 0].sign()", "R(9, 5, 2)")
    assert {"view_as_complex", "view"} <= set(compiled.library_calls)
    compiled.check()
