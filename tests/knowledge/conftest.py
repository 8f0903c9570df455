import pytest

from kernelpro.knowledge.database import Base
from kernelpro.knowledge.entry import Check, Entry, Triggers


@pytest.fixture
def base(tmp_path):
    return Base(tmp_path / "knowledge.db")


@pytest.fixture
def entry():
    """Entries for tests of what comes after admission."""

    def make(name, reason="a reason", targets=("ascend",), moves=None, precision="match", **triggers):
        triggers = Triggers(targets=targets, **(triggers or {"findings": ("ub-overflow",)}))
        check = Check(op="pass", precision=precision)
        return Entry(name=name, triggers=triggers, reason=reason, moves=moves or (name,), check=check)

    return make


@pytest.fixture(autouse=True)
def no_sentence_model(monkeypatch):
    """As on a machine that has never been online."""
    import huggingface_hub

    def unreachable(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments, **options: None)
