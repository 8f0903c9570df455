"""How often the simulated checker agrees with Huawei's memory planner, and what both say of public failures.

python benchmarks/npu_agreement.py --planner ENVIRONMENT [--group fitting] [--count 200] [--seed 0] [--record FILE]
"""

import argparse
import json
import statistics
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from npu_cases import REPORTED, TARGET, draw_cases, verdict
from npu_planner import ask

from kernelpro.tools.npu import check, read_kernel

MEMORIES = {"ub": "ub", "cbuf": "l1", "cc": "l0c"}


def compare(cases, answers):
    pairs, ratios = Counter(), []
    for case, answer in zip(cases, answers, strict=True):
        recording = case.recording()
        ours = verdict(check(recording, TARGET)[1])
        pairs[answer.verdict, ours] += 1
        needed = read_kernel(recording.launches[0], TARGET).memory.single[MEMORIES.get(answer.memory, "ub")].bytes
        ratios += [needed / answer.required_bytes] if answer.required_bytes else []
        if (ours == "overflows") != (answer.verdict == "overflows") or answer.verdict in ("refused", "timeout"):
            said = f"{answer.verdict} {answer.required_bytes or answer.reason[:80]}"
            print(f"  {case}: planner {said}, checker {ours} {needed}")
    decided = {pair: count for pair, count in pairs.items() if pair[0] not in ("refused", "timeout")}
    agreed = sum(count for (theirs, ours), count in decided.items() if (theirs == "overflows") == (ours == "overflows"))
    same = sum(count for (theirs, ours), count in decided.items() if theirs == ours)
    print(f"{sum(decided.values())} of {len(cases)} cases decided by the planner, {len(ratios)} overflowing")
    print(f"fits or overflows: {agreed} agree; with single-buffered as a third outcome: {same}")
    close = sum(abs(ratio - 1) <= 0.05 for ratio in ratios)
    print(f"bytes of an overflow: median ratio {statistics.median(ratios):.3f}, {close} within 5%")


def replay_reports(environment):
    answers = ask(environment, [case.job() for _, case, _ in REPORTED])
    for (source, case, reported), answer in zip(REPORTED, answers, strict=True):
        seen = check(case.recording(), TARGET)[1]
        ours = [finding.rule for finding in seen if finding.severity == "error" or finding.rule == "single-buffered"]
        print(f"  {source}: {case}: reported {reported}, planner {answer.verdict}, checker {ours}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--planner", type=Path, required=True, help="the environment with triton-ascend and ascendnpu-ir"
    )
    parser.add_argument("--group", choices=["held_out", "fitting"], default="held_out")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--record", type=Path, help="save the planner's answers, as the tests read them")
    options = parser.parse_args()
    cases = draw_cases(options.group, options.count, options.seed)
    answers = list(ask(options.planner, [case.job() for case in cases]))
    if options.record:
        rows = [json.dumps(asdict(case) | asdict(answer)) for case, answer in zip(cases, answers, strict=True)]
        options.record.write_text("\n".join(rows) + "\n")
    compare(cases, answers)
    replay_reports(options.planner)


if __name__ == "__main__":
    main()
