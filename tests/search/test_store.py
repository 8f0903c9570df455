import math
import sqlite3
import subprocess
import sys

import pytest

from kernelpro.records import Binary, Candidate, Finding, InputError, Measurement, Node, Step, Verdict
from kernelpro.search.lessons import Lesson
from kernelpro.search.store import RunStore

STEP = Step("k", True, 0.1, binary=Binary(1, 128, 32, 0, 0, {"LDG.E.128": 2}))
NODE = Node(
    1,
    None,
    Candidate("'; DROP TABLE nodes; -- \x00 \udc80 é"),
    Verdict("accept", (Finding("rule", "info", "text"),), "interpreter"),
    Measurement("estimated", 0.1, baselines_ms={"eager": math.inf}, steps=(STEP,)),
)
LESSON = Lesson(1, None, "started", "text")


def test_nodes_and_facts_come_back_equal(tmp_path):
    RunStore(tmp_path / "run.db").put_node(NODE, LESSON)
    RunStore(tmp_path / "run.db").put_fact("step", STEP)
    assert RunStore(tmp_path / "run.db").nodes() == [(NODE, LESSON)]
    assert RunStore(tmp_path / "run.db").fact("step", Step) == STEP


def test_reading_creates_nothing(tmp_path):
    assert RunStore(tmp_path / "run.db").nodes() == []
    assert not list(tmp_path.iterdir())


def foreign(path):
    path.unlink()
    sqlite3.connect(path).execute("CREATE TABLE theirs (x)").connection.close()


def newer(path):
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()


def garbage(path):
    path.write_text("not a database at all\n" * 20)


@pytest.mark.parametrize(("spoil", "cause"), [(foreign, "another program"), (newer, "99"), (garbage, "not a database")])
def test_a_file_that_is_not_ours_is_named_and_left_alone(tmp_path, spoil, cause):
    store = RunStore(tmp_path / "run.db")
    store.put_node(NODE, LESSON)
    spoil(store.path)
    before = store.path.read_bytes()
    for use in (store.nodes, lambda: store.put_node(NODE, LESSON)):
        with pytest.raises(InputError, match=cause):
            use()
    assert store.path.read_bytes() == before


FILL = """
import itertools, pathlib, resource, sys
from kernelpro.records import Candidate, InputError, Node, Verdict
from kernelpro.search.lessons import Lesson
from kernelpro.search.store import RunStore
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    for number in itertools.count(1):
        node = Node(number, None, Candidate("x" * 9000), Verdict("accept"))
        RunStore(pathlib.Path(sys.argv[1])).put_node(node, Lesson(number, None, "started", ""))
except InputError as error:
    print(number, error)
"""


def test_running_out_of_room_is_explained_and_keeps_every_earlier_node(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", FILL, tmp_path / "run.db"], text=True)
    failed_at, message = printed.split(" ", 1)
    assert "cannot write" in message and "same command to resume" in message
    assert len(RunStore(tmp_path / "run.db").nodes()) == int(failed_at) - 1 > 3
