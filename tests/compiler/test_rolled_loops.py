"""Python loops that are captured once: scans over time, and loops over experts or segments."""

import textwrap

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.records import Terms
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.workers.full_size import DryRunWorker

R, I = torch.randn, torch.randint  # noqa: E741


@pytest.fixture
def loop_op(compile_text):
    def build(body, inputs, **options):
        forward = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        text = f"def op(x, y, z, w=None):\n{forward}\n\ndef get_inputs():\n    R, I = torch.randn, torch.randint\n"
        return compile_text(f"{text}    return [{inputs}]\n", **options)

    return build


def rolled(op):
    return any(graph.rolled for graph in op.builder.capture.graphs)


SEQUENCES = "R(2, {T}, 20), R(2, {T}, 20).sigmoid(), R(2, {T}, 12)"
SCANS = {
    "selective": """
        h, ys = x.new_zeros(x.shape[0], x.shape[2], z.shape[2]), []
        for t in range(x.shape[1]):
            h = torch.exp(-y[:, t, :, None] * z[:, t, None].abs()) * h + x[:, t, :, None] * z[:, t, None]
            ys.append((h * z[:, t, None]).sum(-1))
        return torch.stack(ys, 1), h
    """,
    "made before the loop, read by a matmul": """
        decay, drive = (-F.softplus(y)[..., None] * z[:, :, None].abs()).exp(), x[..., None] * z[:, :, None]
        h, ys = torch.zeros_like(drive[:, 0]), []
        for t in range(x.shape[1]):
            h = decay[:, t] * h + drive[:, t]
            ys.append(torch.matmul(h, z[:, t, :].unsqueeze(-1))[:, :, 0])
        return torch.stack(ys, dim=-1) * 2
    """,
    "gated, into a buffer": """
        h, out = x[:, 0], torch.empty_like(x)
        for t in range(x.shape[1]):
            h = y[:, t] * h + (1 - y[:, t]) * torch.tanh(x[:, t] + h)
            out[:, t] = h
        return out
    """,
    "backwards": """
        out, last = torch.zeros_like(x), torch.zeros_like(x[:, 0])
        for t in reversed(range(x.shape[1] - 1)):
            last = x[:, t + 1] - x[:, t] + 0.9 * y[:, t] * last
            out[:, t] = last
        return out
    """,
    "a matrix state with a normaliser": """
        s, n, ys = x.new_zeros(x.shape[0], z.shape[2], x.shape[2]), torch.ones_like(z[:, 0]), []
        for t in range(x.shape[1]):
            k = z[:, t].sigmoid()
            s, n = s * y[:, t, None] + k[..., None] * x[:, t, None], 0.5 * n + k
            ys.append(torch.einsum("bk,bkv->bv", k, s) / (k * n).sum(-1, keepdim=True))
        return torch.stack(ys)
    """,
    "the delta rule": """
        s, ys = x.new_zeros(x.shape[0], z.shape[2], x.shape[2]), []
        for t in range(x.shape[1]):
            k = z[:, t, :, None] / 8
            s = s + k * ((x[:, t] - (s * k).sum(-2)) * y[:, t]).unsqueeze(-2)
            ys.append((s * k).sum(-2)[:, None])
        return torch.cat(ys, 1)
    """,
    "in place, with two states": """
        a, b = x[:, 0].clone(), y[:, 0]
        for t in range(1, x.shape[1]):
            a += b * x[:, t] / t
            b = torch.maximum(b * 0.5, y[:, t - 1])
        return a + b
    """,
}


@pytest.mark.parametrize("name", SCANS)
def test_time_is_one_kernel_for_any_length(loop_op, name):
    op = loop_op(SCANS[name], SEQUENCES.format(T=13))
    assert sum(bool(kernel.recurrence) for kernel in op.kernels()) == 1 and not op.library_calls
    assert max(x.numel.hint for kernel in op.kernels() for x in kernel.outputs) <= 2 * 13 * 20
    op.check()
    op.check(inputs=eval(SEQUENCES.format(T=37)))


LINEAR = """
    s, ys = w, []
    for t in range(x.shape[1]):
        s = {decay} + torch.einsum("bk,bv->bkv", z[:, t], x[:, t]) / 2
        ys.append((z[:, t, :, None].sin() * s).sum(1).tanh())
    return torch.stack(ys, 1), s
"""
MATRICES = "R(3, {T}, 40), R(3, {T}, 20).clamp(-1, 1).round(decimals=1), R(3, {T}, 20), R(3, 20, 40)"


@pytest.mark.parametrize(
    ("decay", "is_chunked"),
    [("s", True), ("s * 0.9", True), ("y[:, t, :1, None] * s", True), ("y[:, t, :, None] * s", False)],
)
def test_a_matrix_state_with_one_decay_is_chunked(loop_op, decay, is_chunked):
    op = loop_op(LINEAR.format(decay=decay), MATRICES.format(T=13))
    assert [kernel.is_chunked_scan for kernel in op.kernels()] == [is_chunked]
    op.check()
    inputs = eval(MATRICES.format(T=70))
    inputs[0][0, 40, 3] = inputs[2][1, 50, 2] = torch.nan
    op.check(inputs=inputs, tolerance=1e-4)


def test_a_chunked_scan_compiles_for_the_card(loop_op, monkeypatch):
    op = loop_op(LINEAR.format(decay="y[:, t, :1, None] * s"), MATRICES.format(T=300))
    monkeypatch.chdir(op.folder)
    worker = DryRunWorker(Setup([op.problem], op.problem, "cpu", op.builder.target, Terms(), op.folder))
    (step,) = worker.candidate(op.source()).steps
    assert step.flops and step.binary.spill_bytes <= 256


NOT_ROLLED = {
    "a branch on the counter": "h = h * 0.5 + x[:, t] if t % 4 else h",
    "a counter of its own": "n += 1; h = h + x[:, t] * (2 if n == 11 else 1)",
    "a count in a dict": "seen['n'] += 1; h = h + x[:, t] * seen['n']",
    "the length of its list": "ys.append(h); h = h + x[:, t] * len(ys)",
    "an earlier item": "ys.append(h); h = ys[-1] * y[:, t]",
    "an iterator": "h = h * next(steps) + x[:, t]",
    "a break": "h = h + x[:, t]\n    if t == 9: break",
    "a state that shifts": "h = h.roll(1, -1) + x[:, t]",
    "a matmul": "h = (h @ y[0, :1].expand(20, 20) / 20 + x[:, t]).tanh()",
}


@pytest.mark.parametrize("name", NOT_ROLLED)
def test_a_loop_whose_iterations_differ_is_unrolled(loop_op, name):
    start = "h, n, seen, ys, steps = x[:, 0], 0, {'n': 0}, [], iter([0.1, 0.7] * 50)"
    op = loop_op(f"{start}\nfor t in range(x.shape[1]):\n    {NOT_ROLLED[name]}\nreturn h", SEQUENCES.format(T=13))
    assert not rolled(op)
    op.check()


@pytest.mark.parametrize("after", ["h + g", "h * t", "h + torch.stack(alias).sum(0)", "h + sum(ys)", "h + ys[3]"])
def test_what_one_iteration_left_behind_keeps_a_loop_unrolled(loop_op, after):
    alias = "alias = ys" if "alias" in after else ""
    loop = "for t in range(x.shape[1]):\n    g = x[:, t] * 2\n    h = h * y[:, t] + g\n    ys.append(h)"
    op = loop_op(f"h, ys = x[:, 0], []\n{alias}\n{loop}\nreturn {after}", SEQUENCES.format(T=9))
    assert not rolled(op)
    op.check()


def test_a_long_loop_that_is_no_scan_is_refused_at_once(loop_op):
    op = loop_op(
        "h = x[:, 0]\nfor t in range(x.shape[1]):\n    h = h.roll(1, -1) + x[:, t]\nreturn h", SEQUENCES.format(T=4096)
    )
    assert "4096 steps are too many to unroll" in op.builder.fallback_reasons[0]


ROUTED = "R({T}, 24), I(-1, 6, ({T}, 2)), R(5, 20, 24), R({T}, 2)"
SEGMENTS = "R({T}, 24), torch.tensor([{T} // 3, 0, 7, {T} // 2 - 7]), R(4, 24, 20), R({T}, 20)"
GROUPS = {
    "experts": (
        """
        out = torch.zeros_like(x)
        for e in range(z.shape[0]):
            token, slot = torch.where(y == e)
            if token.numel() == 0:
                continue
            gate, up = F.linear(x[token], z[e]).chunk(2, dim=-1)
            out.index_add_(0, token, (F.silu(gate) * up) @ z[e][:10] * w[token, slot, None])
        return out
        """.replace("z[e][:10]", "z[:, :10][e]"),
        ROUTED,
    ),
    "one-hot masks": (
        """
        out, mask = x.new_zeros(x.shape[0], 20), F.one_hot(y.clamp(0, 4), 5).permute(2, 1, 0)
        for e in range(5):
            slot, token = torch.where(mask[e])
            out.index_add_(0, token, F.linear(x[token], z[e], z[:, :, 0][e]) * w[token, slot].unsqueeze(-1))
        return out
        """,
        ROUTED,
    ),
    "only the experts that are hit": (
        """
        out, mask = x.new_zeros(x.shape[0], 20), F.one_hot(y.clamp(min=0), 6).permute(2, 1, 0)
        for e in (mask.sum((-1, -2)) > 13).nonzero():
            e = e[0]
            if e == len(z):
                continue
            slot, token = torch.where(mask[e])
            out.index_add_(0, token, F.linear(x[token], z[e]) * w[token, slot, None])
        return out
        """,
        ROUTED,
    ),
    "one expert for each token": (
        """
        out, ids = x[:, :20] * 2, y[:, 0]
        for e in range(len(z)):
            mask = ids == e
            if mask.any():
                out[mask] = F.gelu(x[mask] @ z[e].T)
        return out
        """,
        ROUTED,
    ),
    "a weight's gradient": (
        """
        out, start = x.new_empty(len(y), x.shape[1], w.shape[1]), 0
        for e, count in enumerate(y.tolist()):
            out[e] = x[start : start + count].T @ w[start : start + count]
            start += count
        return out
        """,
        SEGMENTS,
    ),
    "empty segments skipped": (
        """
        out, start = z.clone(), 0
        for e, count in enumerate(y.tolist()):
            if count == 0:
                continue
            end = start + count
            out[e] = x[start:end].t() @ w[start:end]
            start = end
        return out
        """,
        SEGMENTS,
    ),
    "edges": (
        """
        edges, outs = (y.cumsum(0) + 2).tolist(), []
        for e in range(len(y) - 1):
            outs.append(x[edges[e] : edges[e + 1]].T @ w[edges[e] : edges[e + 1]])
        return torch.stack(outs)
        """,
        SEGMENTS,
    ),
    "rows of segments": (
        """
        out, ends, start = w.clone(), y.cumsum(0), 0
        for e in range(len(z)):
            end = int(ends[e])
            out[start:end] = (x[start:end] @ z[e]).relu()
            start = end
        return out
        """,
        SEGMENTS,
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_loop_over_groups_is_grouped_matmuls(loop_op, name):
    body, inputs = GROUPS[name]
    op = loop_op(body, inputs.format(T=40))
    assert rolled(op) and len([kernel for kernel in op.kernels() if kernel.dots]) <= 2
    op.check()
    op.check(inputs=eval(inputs.format(T=700)))


@pytest.mark.parametrize("name", ["experts", "one expert for each token", "rows of segments", "a weight's gradient"])
def test_gradients_of_a_loop_over_groups(loop_op, name):
    loop_op(GROUPS[name][0], GROUPS[name][1].format(T=90), backward=True).check()


def test_a_list_keeps_its_values_when_its_tensor_is_written_to(loop_op):
    body = """
        out, start, y = x.new_empty(len(y), x.shape[1], w.shape[1]), 0, y + 0
        counts = y.tolist()
        y.sub_(y // 2)
        for e, count in enumerate(counts):
            out[e] = x[start : start + count].T @ w[start : start + count]
            start += count
        return out
    """
    op = loop_op(body, SEGMENTS.format(T=40))
    assert rolled(op)
    op.check()


def test_an_expert_that_reads_what_another_wrote_is_left_alone(loop_op):
    body = "out = x.clone()\nfor e in range(len(z)):\n    t, _ = torch.where(y == e)\n"
    op = loop_op(f"{body}    out.index_add_(0, t, out[t] @ z[e].T @ z[e])\nreturn out", ROUTED.format(T=40))
    assert "size that depends on values" in op.builder.fallback_reasons[0]


@pytest.mark.parametrize("backward", [False, True])
def test_grouped_mm_with_a_gather_and_an_activation(loop_op, backward):
    body = "gate, up = torch._grouped_mm(x[w], z.mT, y).chunk(2, -1)\nreturn F.silu(gate) * up"
    inputs = (
        "R(99, 24).bfloat16(), torch.tensor([150, 150, 157, 304]).int(), R(4, 256, 24).bfloat16(), I(0, 99, (304,))"
    )
    op = loop_op(body, inputs, backward=backward)
    assert backward or [len(kernel.dots) for kernel in op.kernels() if kernel.groups] == [2]
    assert "_grouped_mm" not in op.library_calls
    op.check()
    if not backward:
        op.check(Plan(Structure(library=frozenset(op.builder.matmuls()))))


def test_ids_are_sorted_by_counting_if_the_number_of_experts_is_an_attribute(compile_text):
    op = compile_text(
        """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.count, self.weight = 8, nn.Parameter(torch.randn(8, 16, 16))

            def forward(self, x, ids):
                out = torch.zeros_like(x)
                for expert in range(self.count):
                    rows, _ = torch.where(ids == expert)
                    out.index_add_(0, rows, x[rows] @ self.weight[expert])
                return out

        def get_inputs():
            return [torch.randn(5000, 16), torch.randint(8, (5000, 2))]
        """
    )
    assert not op.library_calls
    op.check(inputs=[torch.randn(90, 16), torch.randint(8, (90, 2))])
