"""From a definition's files to an op file and its inputs."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from kernelpro.definitions.choosing import choose_workload
from kernelpro.definitions.op_file import translate
from kernelpro.definitions.reading import read_benchmark
from kernelpro.definitions.stored import portable_files
from kernelpro.kernelbench.problems import find_ops
from kernelpro.problem import load_problem, reduced_problems
from kernelpro.problem.capture import run_for_real
from kernelpro.records import InputError

VAR = {"type": "var"}


def const(value):
    return {"type": "const", "value": value}


def defined(axes, body="return 0", preamble="", **inputs):
    """Each input is given as `dtype axis axis...`."""
    specs = {name: {"dtype": text.split()[0], "shape": text.split()[1:]} for name, text in inputs.items()}
    reference = f"import torch\n{preamble}\ndef run({', '.join(inputs)}):\n    {body}\n"
    return {"name": "op", "op_type": "kind", "axes": axes, "inputs": specs, "outputs": {}, "reference": reference}


def workload(axes, **inputs):
    return {"uuid": "only", "axes": axes, "inputs": inputs}


def stored(key):
    return {"type": "safetensors", "path": "./blob/kind/data.safetensors", "tensor_key": key}


@pytest.fixture
def problem_of(tmp_path):
    def load(path, **sizes):
        benchmark = read_benchmark(path)
        return load_problem(translate(benchmark, choose_workload(benchmark)).write(tmp_path / "op"), sizes)

    return load


@pytest.fixture
def paged():
    axes = {"batch": VAR, "ends": VAR, "used": VAR, "pages": VAR, "page_size": const(4), "width": const(8)}
    definition = defined(
        axes,
        "return torch.stack([cache[kv_indices[a:b]].sum((0, 1)) for a, b in zip(kv_indptr, kv_indptr[1:])]) + q",
        q="float32 batch width",
        cache="float32 pages page_size width",
        kv_indptr="int32 ends",
        kv_indices="int32 used",
        last_page_len="int32 batch",
    )
    return definition | {"constraints": ["ends == batch + 1", "used == kv_indptr[-1].item()", "q is contiguous"]}


PAGED = workload(
    {"batch": 2, "ends": 3, "used": 5, "pages": 9000},
    **{name: stored(name) for name in ("kv_indptr", "kv_indices", "last_page_len")},
)


def assert_valid_pages(q, cache, indptr, indices, last_page_len):
    assert (len(indptr), indptr[0], indptr[-1]) == (len(q) + 1, 0, len(indices))
    assert (indptr.diff() >= 0).all() and 0 <= indices.min() <= indices.max() < len(cache)
    assert 1 <= last_page_len.min() <= last_page_len.max() <= cache.shape[1]


def test_each_format_is_told_by_its_files_and_the_largest_workload_is_chosen(norm, norm_workloads, as_sol, as_trace):
    places = {"SOL-ExecBench": as_sol(norm, norm_workloads), "flashinfer-bench": as_trace(norm, norm_workloads * 2)}
    for name, path in places.items():
        benchmark = read_benchmark(path)
        assert (benchmark.format, len(benchmark.workloads)) == (name, 4)
        assert choose_workload(benchmark).axes == {"rows": 300}
    assert choose_workload(benchmark, "rows-2").axes == {"rows": 20}
    with pytest.raises(InputError, match="4 workloads have a uuid"):
        choose_workload(benchmark, "rows")


def test_a_larger_workload_with_a_size_of_1_is_passed_over(as_sol):
    workloads = [workload({"b": b, "n": n}) | {"uuid": str(b)} for b, n in ((1, 9000), (2, 16))]
    folder = as_sol(defined({"b": VAR, "n": VAR}, x="float32 b n"), workloads)
    assert choose_workload(read_benchmark(folder)).uuid == "2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_give_the_same_op(norm, norm_workloads, as_sol, problem_of, encoding):
    plain = problem_of(as_sol(norm, norm_workloads)).source
    folder = as_sol(norm | {"reference": norm["reference"].replace("\n", "\r\n")}, norm_workloads)
    for path in folder.iterdir():
        path.write_bytes(("\n" + path.read_text().replace("\n", "\r\n \r\n")).encode(encoding))
    assert problem_of(folder).source == plain


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, w: d.pop("reference"), "definition.json: reference: Field required"),
        (lambda d, w: d.update(reference="def run(:"), "reference, line 1: syntax error"),
        (lambda d, w: d.update(reference="run = 3"), "defines no function 'run'"),
        (lambda d, w: d["inputs"].pop("gain"), "run() takes ['x', 'gain', 'eps'], but the inputs are"),
        (lambda d, w: d["inputs"]["x"].update(dtype="half"), "inputs.x.dtype: Input should be 'float64'"),
        (lambda d, w: d["inputs"]["x"].update(shape=["depth"]), "names 'depth', which is not among the axes"),
        (lambda d, w: w[1].update(axes={}), "workload.jsonl, line 2: it gives no value for the axis 'rows'"),
        (lambda d, w: w[0].update(axes={"rows": -1}), "line 1: axes.rows: Input should be greater"),
        (lambda d, w: w[0]["axes"].update(width=7), "'width' is the constant 48, not 7"),
        (lambda d, w: w[0].update(inputs={"y": {"type": "random"}}), "has no input 'y'"),
        (lambda d, w: w[0].update(inputs={"x": {"type": "custom"}}), "has no custom_inputs_entrypoint"),
        (lambda d, w: w[2].update(uuid="rows-9"), "line 3: an earlier line has another workload"),
        (lambda d, w: d["axes"].update(n={"type": "expr", "expression": "rows / 2"}), "is 4.5, which is no size"),
        (lambda d, w: d["axes"].update(n={"type": "expr", "expression": "9 ** 9 ** 9"}), "has no value"),
        (lambda d, w: d["axes"].update(n={"type": "expr", "expression": "exit()"}), "is not arithmetic"),
    ],
)
def test_bad_input_names_its_place_and_its_cause(norm, norm_workloads, as_sol, change, message):
    change(norm, norm_workloads)
    with pytest.raises(InputError, match=re.escape(message)):
        read_benchmark(as_sol(norm, norm_workloads))


def test_a_line_that_is_not_json_is_named(norm, norm_workloads, as_sol):
    folder = as_sol(norm)
    (folder / "mine.jsonl").write_text(json.dumps(norm_workloads[0]) + '\n\n{"uuid": ')
    with pytest.raises(InputError, match=r"mine\.jsonl, line 3 is not JSON"):
        read_benchmark(folder, folder / "mine.jsonl")


def test_no_text_but_the_reference_becomes_code(as_sol, problem_of, tmp_path):
    text = '../"""\'\nraise SystemExit # {0}'
    definition = defined({text: VAR, "class": const(3), "torch": const(2)}, "return x * y", x="float32", y="float32")
    definition |= {"name": text, "description": text, "constraints": [text, "exit() == 1"]}
    definition["inputs"] = {
        text: {"shape": [text, "class", "torch"], "dtype": "float32", "description": text},
        "self": {"shape": None, "dtype": "float32"},
    }
    given = workload({text: 5}, self={"type": "scalar", "value": float("-inf")}) | {"uuid": text}
    problem = problem_of(as_sol(definition, [given]))
    assert problem.path.parent == tmp_path / "op" and "raise SystemExit" not in problem.source
    x, y = problem.inputs()
    assert (x.shape, y) == ((5, 3, 2), float("-inf")) and problem.model()(x, y).isinf().all()


def test_custom_inputs_follow_the_axes_and_the_references_names_keep_their_meaning(as_sol, problem_of):
    preamble = (
        "n = 100\nclass Model: pass\n"
        "def get_inputs(axes, device):\n    return {'k': axes['n'], 'x': torch.ones(axes['half'], device=device)}"
    )
    axes = {"n": VAR, "half": {"type": "expr", "expression": "n / 2"}}
    definition = defined(axes, "return x * n + k", preamble, x="float32 half", k="int32")
    definition["inputs"]["k"]["shape"] = None
    given = workload({"n": 6}, x={"type": "custom"}, k={"type": "custom"})
    folder = as_sol(definition | {"custom_inputs_entrypoint": "get_inputs"}, [given])
    for problem, expected in ((problem_of(folder), [106] * 3), (problem_of(folder, n_="10"), [110] * 5)):
        assert problem.model()(*problem.inputs()).tolist() == expected


def test_inputs_that_are_listed_out_of_order_reach_the_reference_by_name(as_trace, problem_of):
    definition = defined({}, b="float32", unused="float32", a="float32") | {"reference": "def run(a, b): return a - b"}
    assert problem_of(as_trace(definition)).model()(1, 100, 10) == 9


def test_every_type_and_rank_is_drawn(as_sol, problem_of):
    names = ["float64", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "int64", "bool"]
    inputs = {f"x_{name}": f"{name} n 3" for name in names} | {"zero_d": "float16", "packed": "float4_e2m1 3 n"}
    problem = problem_of(as_sol(defined({"n": VAR}, "return packed", **inputs), [workload({"n": 10})]))
    *tensors, zero_d, _ = problem.inputs()
    packed = problem.model()(*problem.inputs())
    assert [(x.dtype, x.shape) for x in tensors] == [(getattr(torch, name), (10, 3)) for name in names]
    assert (zero_d.shape, packed.shape, packed.dtype) == ((), (3, 5), torch.float4_e2m1fn_x2)


def test_random_goes_by_the_name_only_in_sol_execbench(as_sol, as_trace, problem_of):
    names = ("input_layernorm_weight", "up_proj", "rstd", "cos", "attention_mask", "routing_weights")
    files = defined({"n": VAR}, **dict.fromkeys(names, "float32 n n")), [workload({"n": 100})]
    gain, weight, rstd, cos, mask, routing = problem_of(as_sol(*files)).inputs()
    assert (gain == 1).all() and 0.09 < weight.std() < 0.11 and rstd.min() >= 0.1 and cos.abs().max() <= 1
    assert (mask.tril() == 0).all() and mask[0, 1] < -1e38 and torch.allclose(routing.sum(-1), torch.ones(100))
    assert all(0.9 < x.std() < 1.1 for x in problem_of(as_trace(*files)).inputs())


@pytest.mark.parametrize("workloads", [[PAGED], []], ids=["no tensor file", "no workload"])
def test_made_up_integers_are_valid_at_every_size(paged, as_trace, problem_of, workloads):
    for sizes in ({}, {"batch": "7", "used": "3"}, {"used": "50", "pages": "4"}):
        assert_valid_pages(*problem_of(as_trace(paged, workloads), **sizes).inputs())


def test_a_made_up_workload_meets_the_constraints(as_trace):
    definition = defined({"a": VAR, "b": VAR, "c": VAR}, x="float32 a b c")
    axes = choose_workload(read_benchmark(as_trace(definition | {"constraints": ["b >= 5 * a", "c == b + 1"]}))).axes
    assert axes["b"] >= 5 * axes["a"] and axes["c"] == axes["b"] + 1
    with pytest.raises(InputError, match="no sizes were found for which a < 0: give a file with --workloads"):
        choose_workload(read_benchmark(as_trace(definition | {"constraints": ["a < 0"]})))


def test_stored_tensors_are_used_at_their_own_sizes_and_travel(paged, as_trace, problem_of, tmp_path):
    path, file = as_trace(paged, [PAGED]), tmp_path / "trace/blob/kind/data.safetensors"
    values = {"kv_indptr": [0, 4, 5], "kv_indices": [8999, 7, 1, 0, 55], "last_page_len": [3, 1]}
    tensors = {name: torch.tensor(numbers, dtype=torch.int32) for name, numbers in values.items()}
    file.parent.mkdir(parents=True)
    save_file(tensors, file)
    for name, content in portable_files(path).items():
        (copy := tmp_path / "node" / name).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    for place in (path, tmp_path / "node" / path.name):
        assert [x.tolist() for x in problem_of(place).inputs()[2:]] == list(values.values())
    assert_valid_pages(*problem_of(path, pages="20").inputs())

    for damage, message in (({}, "cannot read the tensor"), (tensors | {"kv_indptr": torch.zeros(3)}, "needs int32")):
        save_file(damage, file)
        with pytest.raises(InputError, match=message):
            problem_of(path)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_valid_pages(*problem_of(path).inputs())


def test_integers_of_an_unknown_kind_are_not_made_up(as_trace, problem_of):
    path = as_trace(defined({"n": VAR}, code="int64 n"), [workload({"n": 4}, code=stored("code"))])
    with pytest.raises(InputError, match=r"keeps 'code' in \./blob/kind/data\.safetensors, which is not there"):
        problem_of(path)


def test_a_size_that_is_written_after_a_branch_on_values_is_kept(as_trace, problem_of):
    body = "return x.view(-1, 1000).sum(0) if x.abs().sum() > 0 else x"
    definition = defined({"n": const(1000), "m": const(1000)}, body, x="float32 m n")
    definition["reference"] = definition["reference"].replace(".sum(0)", ".t().view(1000, 1000)")
    for problem in reduced_problems(problem_of(as_trace(definition))):
        run_for_real(problem)


def test_a_batch_finds_definitions_and_passes_over_the_files_beside_them(
    norm, norm_workloads, as_sol, as_trace, tmp_path
):
    for folder in ("cuda/norm", "triton/norm", "triton/other"):
        (as_sol(norm, norm_workloads, folder) / "kernel.py").write_text("def run(): ...")
    (tmp_path / "triton/other/solution.json").write_text('{"name": "theirs"}')
    (tmp_path / "setup.py").write_text("")
    as_trace(norm).with_name("broken.json").write_text("{")
    before = find_ops(tmp_path)
    assert [op.name for op in before] == ["broken", "cuda-norm", "norm_w48", "other", "triton-norm"]
    assert [op.name for op in find_ops(tmp_path / "cuda/norm")] == ["norm"]
    as_sol(norm, norm_workloads[:1], "triton/other")
    assert [op.name for op in find_ops(tmp_path) if op not in before] == ["other"]
