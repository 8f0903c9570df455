import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kernelpro.knowledge.database import Base, UnusableBase
from kernelpro.knowledge.distillation import distill, is_suspect
from kernelpro.records import InputError


def names(base):
    return [stored.entry.name for stored in base.entries()]


def use(base, name, *effects):
    base.record_uses([(base.find(name).id, effect) for effect in effects], "op", "ascend910b")


def test_writers_that_start_together_lose_nothing(tmp_path, entry):
    def work(number):
        base = Base(tmp_path / "new.db", [entry("shipped")])
        base.change("add", [entry(f"entry-{number}")])
        use(base, "shipped", "repaired")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))
    base = Base(tmp_path / "new.db")
    assert len(names(base)) == 17 and base.find("shipped").helped == 16


def _other_database(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE accounts (name)")


def _newer(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")


DAMAGE = {
    "text": (lambda path: path.write_text("my notes\n" * 50), "damaged"),
    "one byte": (lambda path: path.write_text("x"), "damaged"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
    "last page": (lambda path: path.write_bytes(path.read_bytes()[:-4096] + b"\xff" * 4096), "damaged"),
    "another program's": (_other_database, "not a knowledge base"),
    "newer": (_newer, "format 99"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_base_is_reported_and_left_as_it_is(base, entry, kind):
    base.change("add", [entry("first")])
    damage, said = DAMAGE[kind]
    damage(base.path)
    before = base.path.read_bytes()
    with pytest.raises(UnusableBase, match=said):
        Base(base.path, [entry("shipped")]).change("add", [entry("second")])
    assert base.path.read_bytes() == before


def test_a_folder_is_not_a_base(tmp_path):
    with pytest.raises(UnusableBase, match="cannot use"):
        Base(tmp_path)


def test_a_release_replaces_its_entries_but_does_not_revive_a_pruned_one(base, entry):
    Base(base.path, [entry("kept", "old"), entry("bad")])
    use(base, "bad", *["failed"] * 3)
    distill(base)
    Base(base.path, [entry("kept", "new"), entry("bad")])
    assert [(stored.entry.name, stored.entry.reason) for stored in base.entries()] == [("kept", "new")]


def test_distillation_prunes_by_effect_and_can_be_undone(base, entry):
    base.change("add", [entry(name, findings=(name,)) for name in ("harmful", "mixed", "unlucky", "unused")])
    use(base, "harmful", "failed", "slower", "failed", "failed", "faster")
    use(base, "mixed", "failed", "failed", "failed", "repaired")
    use(base, "unlucky", "failed")
    before = base.digest()
    assert [stored.entry.name for stored in base.entries() if is_suspect(stored)] == ["unlucky"]
    assert distill(base, dry_run=True).pruned and base.digest() == before
    assert distill(base).pruned == {"harmful": "harmed 4 times and helped 1"}
    assert names(base) == ["mixed", "unlucky", "unused"] and distill(base).change is None
    base.undo()
    assert base.digest() == before


def test_duplicates_merge_their_triggers_and_records(base, entry):
    same = {"moves": ("smaller-tile",), "findings": ("ub-overflow",)}
    base.change("add", [entry("a", ops=("softmax",), **same), entry("b", ops=("norm",), **same)])
    base.change("add", [entry("elsewhere", targets=("cuda",), **same)])
    use(base, "a", "same")
    use(base, "b", "repaired")
    assert distill(base).merged == {"b": ("a",)}
    merged = base.find("b")
    assert set(merged.entry.triggers.ops) == {"softmax", "norm"} and merged.effects == {"same": 1, "repaired": 1}
    assert names(base) == ["elsewhere", "b"]
    with pytest.raises(InputError, match="undo it before"):
        base.undo(1)
    base.undo()
    assert names(base) == ["a", "b", "elsewhere"] and base.find("b").effects == {"repaired": 1}


@pytest.mark.parametrize(
    ("reply", "left"), [(None, ["wider", "taller"]), ("`Second`.", ["taller"]), ("Delete all.", ["wider", "taller"])]
)
def test_only_a_models_clear_answer_settles_a_conflict(base, entry, reply, left):
    base.change("add", [entry("wider"), entry("taller")])
    result = distill(base, ask=reply and (lambda prompt: reply))
    assert names(base) == left and bool(result.conflicts) == (len(left) == 2)


def test_there_may_be_nothing_to_undo(base):
    with pytest.raises(InputError, match="no change left"):
        base.undo()
