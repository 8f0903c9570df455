"""Plans are ranked by their estimates. A scripted plan's source lists its kernels' times."""

from types import SimpleNamespace

import pytest

from kernelpro.agents.coder import Brief, BuiltInCoder
from kernelpro.agents.screening import Screen
from kernelpro.records import Candidate, Measurement, Node, Step, Verdict


def plan(source):
    return Candidate(source, plan="{}")


def node(source, verdict="accept"):
    time_ms = sum(map(float, source.split()))
    return Node(1, None, plan(source), Verdict(verdict), Measurement("estimated", time_ms))


def coder_for(seeds, structures=None, schedules=(), budget=8, is_measured=False):
    estimated = set()

    def estimates(candidates):
        estimated.update(x.source for x in candidates)
        steps = ([Step(str(n), True, float(ms)) for n, ms in enumerate(x.source.split())] for x in candidates)
        return list(map(tuple, steps))

    def expand(parent, history):
        tried = {other.candidate.source for other in history}
        return next((plan(source) for source in schedules if source not in tried), None)

    compiler = SimpleNamespace(
        seeds=lambda: list(map(plan, seeds)),
        restructured=lambda candidate: map(plan, (structures or {}).get(candidate.source, ())),
        expand=expand,
        apply=lambda candidate, moves: None,
        is_graphed=lambda candidate: False,
        has_same_kernels=lambda candidate, parent: True,
    )
    return BuiltInCoder(compiler, pytest.fail, Screen(compiler, estimates, budget, is_measured)), estimated


def written(coder, parent=None, history=()):
    return [candidate.source for candidate in iter(lambda: coder.write(Brief(parent, history, ())), None)]


@pytest.mark.parametrize(("is_measured", "starts"), [(False, ["9", "2", "2.1"]), (True, ["9", "2", "2.1", "2.9"])])
def test_the_best_structures_follow_the_first_plan(is_measured, starts):
    structures = {"6": ["7", "2.9"], "2.9": ["6", "2.1", "2"], "9": ["1"]}
    assert written(coder_for(["9", "6"], structures, is_measured=is_measured)[0]) == starts


def test_a_slower_structure_is_tried_once_the_faster_ones_are_rejected():
    coder, _ = coder_for(["1", "8", "5"])
    assert written(coder) == ["1"]
    assert written(coder, history=(node("1", "reject"),)) == ["5"]


def test_the_first_plan_waits_for_no_estimate_and_the_spare_plans_are_limited():
    coder, estimated = coder_for(["99"], {"99": list(map(str, range(90, 10, -1)))}, budget=3)
    assert coder.write(Brief(None, (), ())).source == "99" and not estimated
    assert written(coder)[0] == "87" and len(estimated) == 1 + 4


@pytest.mark.parametrize(("is_measured", "kept"), [(False, ["9 4"]), (True, ["5 5.1", "9 4"])])
def test_a_schedule_that_promises_nothing_is_dropped(is_measured, kept):
    coder, _ = coder_for(["5 5"], schedules=["5 5.1", "20 5", "9 4"], is_measured=is_measured)
    assert written(coder, node("5 5")) == kept


def test_a_repair_is_not_estimated_and_a_node_that_is_far_behind_is_closed():
    coder, estimated = coder_for(["5"], schedules=["50", "4"])
    assert written(coder, node("5"), (node("2"),)) == []
    assert written(coder, node("5", "reject")) == ["50", "4"] and not estimated
