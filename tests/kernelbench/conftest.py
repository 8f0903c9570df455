import pytest

from kernelpro.agents.settings import Settings
from kernelpro.kernelbench.batch import Header, begin_batch
from kernelpro.kernelbench.jobs import BatchEntry
from kernelpro.kernelbench.problems import OpFile
from kernelpro.records import Finding
from kernelpro.report.result import Result

BASELINES_MS = {"eager": 24.0, "compile": 12.0, "eager_default": 48.0}


@pytest.fixture
def made_up_batch(tmp_path):
    """A level 1 batch from strict speed-ups. None is a failure, and "constant" an op with a constant output."""

    def make(name, speedups, protocol="strict", timing="measured", first_id=1, **settings):
        (tmp_path / name).mkdir()
        batch = begin_batch(tmp_path / name, Header(protocol, Settings(**settings), "a card"))
        for number, speedup in enumerate(speedups, first_id):
            op = OpFile("1", f"{number}_op", "digest")
            findings = (Finding("constant-output", "warning", ""),) if speedup == "constant" else ()
            time_ms = speedup and BASELINES_MS["compile"] / (1000 if findings else speedup)
            figures = {"verified_on": "gpu", "timing": timing, "time_ms": time_ms, "baselines_ms": BASELINES_MS}
            result = Result(op.name, "improved", findings=findings, **figures) if speedup else Result(op.name, "failed")
            batch.put(BatchEntry(op, 30, result))
            if speedup:
                (batch.folder / op.folder / "kernel.py").write_text(op.name)
        return batch

    return make
