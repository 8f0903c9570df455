"""The fixture is a batch as the first release wrote it. It is never regenerated."""

import json
import shutil

from kernelpro.agents.settings import Settings
from kernelpro.api.folder import Identity, refusal
from kernelpro.compiler import Compiler
from kernelpro.hardware import load_target
from kernelpro.kernelbench.batch import load, open_batch
from kernelpro.kernelbench.summary import Summary, summarise
from kernelpro.problem import load_problem
from kernelpro.report.result import Result
from kernelpro.search.store import RunStore


def test_a_batch_and_its_run_of_format_1_open_whole_and_resume(fixtures, tmp_path):
    folder = shutil.copytree(fixtures / "format1", tmp_path / "batch")
    run, problem = folder / "ops" / "double", load_problem(folder / "double.py")
    assert summarise(open_batch(folder)) == load(folder / "summary.json", Summary)
    stored, opened = json.loads((run / "result.json").read_text()), load(run / "result.json", Result)
    stored["settings"] |= {"backward": False, "autocast": None, "tunes_only": False}
    added = {"gpu_seconds": None, "kernel_file": "kernel.py", "missing_baselines": [], "covers": "", "advice": []}
    added |= {"baseline_peak_bytes": {}, "gradient_bytes": 0, "fastest": None}
    stored["steps"] = [step | {"guessed_lines": []} for step in stored["steps"]]
    assert json.loads(json.dumps(opened, default=vars)) == stored | added

    settings = Settings("h100", precision="tf32", knowledge="off")
    assert refusal(run, Identity(problem.name, problem.digest, None, None, settings)) is None
    nodes = [node for node, _ in RunStore(run / "run.db").nodes()]
    compiler = Compiler(problem, (problem,), load_target("h100"), settings.terms)
    assert len(nodes) == 2 and compiler.expand(nodes[0], nodes)
