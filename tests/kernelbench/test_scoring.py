import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kernelpro.cli import build_app
from kernelpro.kernelbench.compare import compare, holm
from kernelpro.kernelbench.jobs import BatchEntry
from kernelpro.kernelbench.problems import OpFile, find_ops
from kernelpro.kernelbench.runner import publish
from kernelpro.kernelbench.summary import summarise
from kernelpro.records import InputError
from kernelpro.report.result import Result


def test_strict_scores_over_the_faster_baseline_with_losses_and_failures_at_one(made_up_batch):
    level = summarise(made_up_batch("a", [40, 2, 0.5, None, "constant"])).levels["1"]
    assert (level.total, level.correct, level.timing) == (4, 3, "measured")
    assert (level.geomean, level.capped_geomean, level.median) == pytest.approx((80**0.25, 20**0.25, 1.5))
    assert level.fast_p == {"0": 0.75, "1": 0.5, "1.5": 0.5, "2": 0.25, "5": 0.25}
    assert (level.no_gain, level.constant) == (["3_op", "4_op"], ["5_op"])


def test_a_problem_whose_baseline_did_not_run_is_listed_and_earns_nothing(made_up_batch):
    batch = made_up_batch("a", [2, 2, None])
    entry = batch.entries()[1]
    batch.put(replace(entry, result=replace(entry.result, baselines_ms={"eager": 24.0})))
    assert summarise(batch).levels["1"].baseline_missing == ["2_op"]
    entry = batch.entries()[0]
    batch.put(replace(entry, result=replace(entry.result, baselines_ms={"eager": 24.0})))
    level = summarise(batch).levels["1"]
    assert (level.baseline_missing, level.geomean) == (["1_op", "2_op"], 1)


def test_an_estimated_batch_is_scored_over_the_same_baselines(made_up_batch):
    batch = made_up_batch("a", [2, 2], timing="estimated")
    entry = batch.entries()[1]
    batch.put(
        replace(entry, result=replace(entry.result, baselines_ms={"eager": 24.0}, missing_baselines=("compile",)))
    )
    assert [row.gain for row in summarise(batch).problems] == pytest.approx([2, 1])


def test_paper_scores_over_default_eager_and_also_over_the_fastest_setting(made_up_batch):
    level = summarise(made_up_batch("a", [2], "paper")).levels["1"]
    assert (level.geomean, level.geomean_over_fastest_pytorch) == pytest.approx((8, 2))


def test_shards_join_one_table_and_an_estimate_earns_nothing_in_a_measured_one(made_up_batch):
    batch = made_up_batch("a", [2, 2])
    batch.add(made_up_batch("b", [5, 3], first_id=2))
    batch.add(made_up_batch("c", [9], first_id=4, timing="estimated"))
    assert [row.gain for row in summarise(batch).problems] == pytest.approx([2, 2, 3, 1])
    with pytest.raises(InputError, match="paper protocol"):
        batch.add(made_up_batch("d", [2], "paper"))


def test_export_uses_the_names_that_kernelbench_reads(made_up_batch, tmp_path):
    assert made_up_batch("a", [None, 2]).export(tmp_path / "kb") == 1
    assert (tmp_path / "kb/level_1_problem_2_sample_0_kernel.py").read_text() == "2_op"


def test_a_damaged_entry_is_named(made_up_batch):
    batch = made_up_batch("a", [2])
    (batch.folder / "level1/1_op/entry.json").write_text("[")
    with pytest.raises(InputError, match=r"1_op/entry\.json is damaged"):
        batch.entries()


def test_ops_are_found_by_level_and_id_in_a_checkout_or_a_plain_folder(tmp_path):
    files = {"level1/10_b": "", "level1/2_a": "", "level2/2_c": "", "level4/1_d": ""}
    files |= {"mine/op": "import shared\nget_inputs", "mine/shared": "", "mine/_private": "", "mine/broken": "def ("}
    for name, text in files.items():
        (tmp_path / "KernelBench" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "KernelBench" / f"{name}.py").write_text(text)

    def names(folder, **choice):
        return [op.name for op in find_ops(tmp_path / folder, **choice)]

    assert names(".") == names("KernelBench") == ["2_a", "10_b", "2_c"]
    assert names(".", levels=["1"], ids=["3-10"]) == ["10_b"]
    assert names("KernelBench/level4") == ["1_d"]
    assert names("KernelBench/mine") == ["broken", "op"]
    for choice, cause in [({"levels": ["3"]}, "has levels 1, 2, 4"), ({"ids": ["2", "77"]}, "matches 77")]:
        with pytest.raises(InputError, match=cause):
            names(".", **choice)


def test_compare_gives_the_exact_p_values_and_effects(made_up_batch):
    first = made_up_batch("a", [None] * 6 + [2, 2, "constant"], search="greedy")
    other = made_up_batch("b", [2, 3, 4, 5, 6, 7, 2, 1.6, 3])
    (contrast,) = compare([first.folder, other.folder]).contrasts
    assert (contrast.problems, contrast.differs_in) == (8, ["search 'mcts' instead of 'greedy'"])
    correctness, speed = contrast.correctness, contrast.speed
    assert (correctness.p, correctness.odds_ratio) == pytest.approx((2 / 2**6, 13))
    # Seven pairs differ, and only the smallest is a loss: two of the 128 sign patterns are as extreme on each side.
    assert (speed.wins, speed.losses, speed.p) == (6, 1, pytest.approx(4 / 128))
    assert (speed.rank_biserial, speed.cliffs_delta) == pytest.approx((26 / 28, (58 - 2) / 64))
    assert speed.p_holm == pytest.approx(2 * 4 / 128)


def test_holm_steps_down_and_stays_monotonic():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def test_a_batch_does_not_differ_from_its_own_summary(made_up_batch):
    batch = made_up_batch("a[red]", [2, None])
    publish(batch)
    arguments = ["compare", str(batch.folder), str(batch.folder / "summary.json")]
    (contrast,) = json.loads(CliRunner().invoke(build_app(), [*arguments, "--json"]).stdout)["contrasts"]
    assert (contrast["correctness"]["p"], contrast["speed"]["p"], contrast["speed"]["cliffs_delta"]) == (1, 1, 0)
    assert "a[red]: strict protocol, measured times" in CliRunner().invoke(build_app(), arguments).stdout


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"timing": "estimated"}, "never mix"), ({"protocol": "paper"}, "protocol"), ({"first_id": 9}, "in common")],
)
def test_batches_that_cannot_be_paired_are_refused(made_up_batch, other, cause):
    with pytest.raises(InputError, match=cause):
        compare([made_up_batch("a", [2]).folder, made_up_batch("b", [2], **other).folder])


def test_the_report_keeps_names_and_errors_as_text(made_up_batch):
    batch = made_up_batch("a", [2], timing="estimated")
    batch.put(BatchEntry(OpFile("1", "<img src=x>", ""), 30, Result("<img src=x>", "failed"), error="<script>"))
    publish(batch)
    page = (batch.folder / "report.html").read_text()
    assert "<img" not in page and page.count("<script") == 1
    assert all(text in page for text in ("&lt;script&gt;", "1.41x", "Every time here is an estimate"))
