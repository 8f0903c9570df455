"""How many candidates the built-in coder needs to port a Hopper schedule to the NPU, with and without knowledge.

python benchmarks/knowledge_ablation.py OP.PY... > benchmarks/results/knowledge_ablation.csv

Every arm starts from the first plan for an H100, has the same moves, and learns nothing. A kernel is valid when the
checker finds no error; numerics are not run. `tree` is the product's search, and `chain` always repairs the latest
candidate. Then seven bad entries are planted, the ops are run again, and the base is distilled. A cell is empty if no
valid kernel was reached. The totals go to standard error.
"""

import argparse
import csv
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from npu_cases import TARGET, recorded
from triton.compiler.errors import CompilationError

from kernelpro.agents import evaluation
from kernelpro.agents.coder import NOT_JUDGED_YET, Brief, BuiltInCoder
from kernelpro.agents.critic import RuleCritic
from kernelpro.agents.learning import AdvisedCritic, Learning
from kernelpro.agents.profiler import Profiler
from kernelpro.agents.settings import Limits, Settings
from kernelpro.agents.shared_tree import SharedTree
from kernelpro.agents.workflow import Agents, Search
from kernelpro.compiler import MOVES, Compiler
from kernelpro.knowledge.admission import open_base
from kernelpro.knowledge.distillation import distill, failing
from kernelpro.knowledge.embedding import sentence_model
from kernelpro.knowledge.retrieval import BOTH
from kernelpro.knowledge.synthesis import Episode, entry_from
from kernelpro.problem import load_problem
from kernelpro.records import Finding, Measurement, Node, Terms, Verdict
from kernelpro.search.store import RunStore
from kernelpro.tools.npu import check

BUDGET = 30
ARMS = {"none": (), "syntax": ("syntax",), "bottleneck": ("bottleneck",), "both": BOTH}
RULES = RuleCritic({move.name: move.answers for move in MOVES})
PLANTED = 7  # as many as in Hawk's ablation
BAD_MOVES = [("double-block-m",), ("double-block-n", "double-block-m"), ("double-block-k", "double-block-m")]

say = partial(print, file=sys.stderr, flush=True)


class FromHopper(Compiler):
    def seeds(self):
        return list(filter(None, [self.from_plan()]))


class Checker:
    """A judge that asks only the NPU checker, once for each source."""

    def __init__(self, problem):
        self.checked = cache(lambda source: check(recorded(problem, source)[0], TARGET))

    def verify(self, candidate, complete):
        return Verdict("accept", complete=complete)

    def measure(self, candidate, start=None, final=False):
        try:
            steps, findings = self.checked(candidate.source)
        except CompilationError as error:
            return None, (Finding("compile-error", "error", str(error)[-200:]),)
        return Measurement("estimated", sum(step.time_ms for step in steps), steps=steps), findings

    def cancel(self):
        pass


class Port:
    """One op, on its way from Hopper to the NPU."""

    def __init__(self, path):
        self.problem = load_problem(path)
        self.compiler, self.evaluator = (
            FromHopper(self.problem, (self.problem,), TARGET, Terms()),
            Checker(self.problem),
        )
        self.start = self.judged(self.compiler.seeds()[0], None, 1)
        self.errors = sorted({finding.rule for finding in self.start.verdict.findings if finding.severity == "error"})

    def judged(self, candidate, parent, number):
        return evaluation.assess_completely(
            self.evaluator, Node(number, parent and parent.id, candidate, NOT_JUDGED_YET)
        )

    def count(self, strategy, base, axes, records=False):
        """The number of candidates after the start, up to the one that is valid; None if there is none."""
        learning = Learning(base, self.problem, TARGET, Terms(), say, axes)
        nodes = strategy(self, AdvisedCritic(RULES, learning) if axes else RULES)
        if records:
            learning.record_uses(nodes)
        return next((at for at, node in enumerate(nodes) if node.verdict.verdict == "accept"), None)

    def tree(self, critic):
        with tempfile.TemporaryDirectory() as folder:
            tree = SharedTree(RunStore(Path(folder) / "run.db"))
            agents = Agents(BuiltInCoder(self.compiler, say), self.evaluator, Profiler(TARGET), critic)

            def stop_if_valid(node):
                if node.verdict.verdict == "accept":
                    search.stop()

            search = Search(agents, tree, Settings(), Limits(BUDGET, jobs=1), stop_if_valid)
            search.run()
            return tree.nodes

    def chain(self, critic):
        nodes, lessons, parent, candidate = [], [], None, self.start.candidate
        while candidate and len(nodes) < BUDGET:
            node = self.judged(candidate, parent, len(nodes) + 1)
            review = critic.review(node, Brief(parent, tuple(nodes), tuple(lessons)))
            nodes.append(replace(node, moves=review.moves))
            lessons.append(review.lesson)
            if node.verdict.verdict == "accept":
                break
            options = ((other, self.compiler.expand(other, nodes)) for other in reversed(nodes))
            parent, candidate = next((option for option in options if option[1]), (None, None))
        return nodes

    def bad_entry(self, moves):
        """What synthesis would write if it took a larger tile, unverified, for the repair of an overflow."""
        larger = self.compiler.apply(self.start.candidate, moves, self.start.verdict.findings)
        episode = Episode((self.start, Node(2, 1, larger, Verdict("accept"))))
        return entry_from(episode, self.problem, TARGET, Terms())


def ablate(port, base):
    row = {"problem": port.problem.name, "errors": " ".join(port.errors)}
    for strategy in (Port.tree, Port.chain):
        row |= {f"{strategy.__name__}_{arm}": port.count(strategy, base, axes) for arm, axes in ARMS.items()}
    say(*row.values())
    return row


def plant_and_distill(ports, rows, base):
    overflowing = [port for port in ports if "ub-overflow" in port.errors][:PLANTED]
    planted = [port.bad_entry(BAD_MOVES[at % len(BAD_MOVES)]) for at, port in enumerate(overflowing)]
    base.change("plant", planted)  # admission would refuse them
    for port, row in zip(ports, rows, strict=True):
        row["chain_planted"] = port.count(Port.chain, base, BOTH, records=True)
    names, pruned = {entry.name for entry in planted}, distill(base, failing(base)).pruned
    for name, reason in pruned.items():
        say(f"pruned the {'planted' if name in names else 'shipped'} {name}: {reason[:80]}")
    say(f"{len(names - pruned.keys())} of {len(names)} planted entries are left")
    for port, row in zip(ports, rows, strict=True):
        row["chain_distilled"] = port.count(Port.chain, base, BOTH)


def summarise(rows, strategy):
    """Means are over the ops on which every arm reached a valid kernel, so that no failure needs a made-up count."""
    arms = [column for column in rows[0] if column.startswith(strategy)]
    shared = [row for row in rows if all(row[arm] for arm in arms)]
    for arm in arms:
        mean = f"{statistics.mean(row[arm] for row in shared):.2f}" if shared else "none"
        say(f"{arm}: {sum(bool(row[arm]) for row in rows)} of {len(rows)} valid; mean on {len(shared)} ops {mean}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", type=Path, nargs="+")
    paths = parser.parse_args().ops
    if not sentence_model(download=True):
        raise SystemExit("the sentence model cannot be downloaded")
    with tempfile.TemporaryDirectory() as folder:
        base = open_base(Path(folder) / "knowledge.db")
        ports = [port for port in map(Port, paths) if port.errors]
        say(f"{len(ports)} of {len(paths)} ops start invalid; the base is {base.digest()}")
        rows = [ablate(port, base) for port in ports]
        plant_and_distill(ports, rows, base)
    writer = csv.DictWriter(sys.stdout, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    for strategy in ("tree", "chain"):
        summarise(rows, strategy)


if __name__ == "__main__":
    main()
