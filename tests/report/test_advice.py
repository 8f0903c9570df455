from dataclasses import replace

import pytest

from kernelpro.agents.settings import Settings
from kernelpro.records import Finding, Step
from kernelpro.report.advice import closing_advice
from kernelpro.report.result import Result

MATMUL = Step("linear_kernel", True, 1.0, bound="compute", operands="fp32")
PACK, SORT = Step("pack_weight_kernel", True, 1.0), Step("aten.sort", False, 1.0)


def advice(*steps, floor_ms=0.0, **fields):
    result = Result("op", "unmeasured", time_ms=sum(x.time_ms for x in steps), floor_ms=floor_ms, steps=steps, **fields)
    return " ".join(closing_advice(result, [PACK.name], ["sort"]))


@pytest.mark.parametrize(
    ("step", "option"), [(MATMUL, "--precision tf32"), (PACK, "--frozen-weights"), (SORT, "--model")]
)
def test_an_option_is_advised_only_for_a_step_that_matters(step, option):
    assert option in advice(step, Step("other_kernel", True, 3.0))
    assert advice(step, Step("other_kernel", True, 30.0)) == ""


def test_an_option_that_is_in_use_is_not_advised():
    assert advice(MATMUL, settings=Settings(precision="tf32")) == ""


def test_more_budget_is_advised_only_if_it_ran_out_far_from_the_floor():
    step = Step("other_kernel", True, 1.0)
    assert "--budget" in advice(step, floor_ms=0.5, ending="budget")
    assert "--budget" not in advice(step, floor_ms=0.5, ending="exhausted")
    assert advice(step, floor_ms=0.95, ending="budget").startswith("It is within 5% of the hardware floor.")


def test_of_the_profilers_findings_only_those_about_the_op_are_passed_on():
    waits = Finding("host-sync", "warning", "The host waits 2 times.", saving_ms=0.5)
    step, narrow = Step("other_kernel", True, 1.0), replace(waits, rule="narrow-loads", message="Loads are narrow.")
    assert advice(step, findings=(narrow, waits)).startswith("The host waits 2 times. Avoid .item()")
