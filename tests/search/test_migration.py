"""The fixtures are a run and a knowledge base as release 0.1.0 wrote them. They are never regenerated."""

import json
import lzma
import sqlite3
from contextlib import closing

import pytest

from kernelpro.compiler import MOVES, Compiler
from kernelpro.hardware import load_target
from kernelpro.knowledge.admission import open_base, shipped_entries
from kernelpro.knowledge.entry import Entry
from kernelpro.migration import MOVES as RENAMED
from kernelpro.problem import load_problem
from kernelpro.records import MOVE_JOINER, Terms
from kernelpro.search.store import RunStore

KNOWN = {move.name for move in MOVES}


@pytest.fixture
def released(fixtures, tmp_path):
    def unpacked(name):
        (tmp_path / name).write_bytes(lzma.decompress((fixtures / "format1_moves" / f"{name}.xz").read_bytes()))
        return tmp_path / name

    return unpacked


def test_every_old_name_maps_to_a_move():
    assert set(RENAMED.values()) <= KNOWN and KNOWN.isdisjoint(RENAMED)


def test_an_old_run_keeps_its_moves_and_its_tuned_schedules(released, fixtures):
    nodes, lessons = zip(*RunStore(released("run.db")).nodes(), strict=True)
    moves = [None, "halve-block-m", "halve-block-n", "halve-block-k", "double-block-n"]
    assert [node.candidate.move for node in nodes] == [lesson.move for lesson in lessons] == moves
    assert nodes[4].moves and {part for move in nodes[4].moves for part in move.split(MOVE_JOINER)} <= KNOWN

    problem = load_problem(fixtures / "format1_moves" / "linear.py")
    compiler = Compiler(problem, (problem,), load_target("ascend910b"), Terms())
    plan = json.loads(compiler.from_plan(nodes[1].candidate.plan).plan)["plan"]
    (schedule,) = plan["schedules"].values()
    assert plan["structure"]["exact_matmuls"] and schedule["transposed_loads"]
    assert [schedule[name] for name in ("block_m", "block_n", "block_k", "persistent_programs")] == [64, 256, 128, 24]


def test_an_old_base_keeps_each_entry_with_its_record(released):
    path = released("knowledge.db")
    with closing(sqlite3.connect(path)) as database, database:
        ids = dict(database.execute("SELECT name, id FROM entries"))
        database.execute("UPDATE entries SET active = 0 WHERE name = 'port-matmul'")
        database.execute("INSERT INTO uses VALUES (?, 'faster', 'op', 'ascend910b', '')", [ids["port-convolution"]])
    base = open_base(path)
    assert not base.find("port-matmul").active
    used = base.find("port-convolution")
    assert used.id == ids["port-convolution"] and used.helped == 1 and used.entry in shipped_entries()
    assert {move for stored in base.entries(inactive_too=True) for move in stored.entry.moves} <= KNOWN


def test_an_entry_file_may_use_the_old_names(released):
    fields = next(entry for entry in shipped_entries() if entry.moves).model_dump()
    assert Entry.model_validate(fields | {"moves": ["turn-operands", "tma"]}).moves == ("transposed-loads", "tma")
