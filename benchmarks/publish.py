"""Keep what scripts/gpu-run measured in benchmarks/results/, and rewrite the tables in the docs from there.

python benchmarks/publish.py [STATE]
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import fmean, geometric_mean

from kernelpro.search.store import RunStore

ROOT = Path(__file__).parents[1]
BATCHES = ("sample-ops", "kernelbench-strict", "kernelbench-paper")
STREAMING_BYTES = 100e6
NOT_MEASURED = "**not measured**"


def read(path):
    return json.loads(path.read_text()) if path.exists() else None


def check_card(name):
    if "stand-in" in str(name).lower():
        raise SystemExit("These results are from the stand-in card, whose times mean nothing. Nothing was changed.")


def keep(archive, results):
    """The summaries, and the plan and timing of every candidate, by which the estimate can be corrected."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.unpack_archive(archive, scratch, "tar", filter="data")
        state = read(Path(scratch, "state.json"))
        check_card(state["card"])
        if state["small"]:
            raise SystemExit("These results are from a rehearsal at small sizes. Nothing was changed.")
        folder = results / "-".join(re.findall(r"[a-z0-9]+", state["card"].lower()))
        folder.mkdir(parents=True, exist_ok=True)
        summaries = {f"{name}.json": Path(scratch, name, "summary.json") for name in BATCHES}
        for name, path in (summaries | {x: Path(scratch, x) for x in ("ceilings.json", "state.json")}).items():
            if path.exists():
                (folder / name).write_text(json.dumps(read(path), separators=(",", ":")) + "\n")
        for name in (name for name in BATCHES if Path(scratch, name).exists()):
            rows = [row for path in sorted(Path(scratch, name).rglob("run.db")) for row in timings(path)]
            (folder / f"{name}.timings.jsonl").write_text("".join(json.dumps(x, default=vars) + "\n" for x in rows))


def timings(database):
    for node, _ in RunStore(database).nodes():
        if node.measurement:
            yield {"problem": database.parent.name, "plan": node.candidate.plan, "measurement": node.measurement}


def table(*rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def times(gain):
    return f"{gain:.2f}x" if gain else "-"


def setting(summary):
    rows = summary["problems"]
    versions = next((row["machine"]["versions"] for row in rows if row["machine"]["versions"]), {})
    software = f"torch {versions.get('torch')}, Triton {versions.get('triton')}"
    return f"{summary['gpu']}, {software}, budget {max(row['budget'] for row in rows)}"


def copy_shares(problem, ceilings):
    """A step's bytes count a long row once for each time that it is read."""
    traced = [x for x in problem["steps"] if ceilings and x["generated"] and x["time_ms"] > x["idle_ms"]]
    streaming = [x for x in traced if not x["flops"] and x["bytes_moved"] >= STREAMING_BYTES]
    return [x["bytes_moved"] / (x["time_ms"] - x["idle_ms"]) / 1e9 / ceilings["copy_tbps"] for x in streaming]


def sample_ops(summary, ceilings):
    """The table and the headline. Losses count as they are."""
    rows, gains = [("Op", "Status", "ms", "Over eager", "Over `torch.compile`", "Share of copy bandwidth")], []
    for problem in summary["problems"]:
        figures = ["-"] * 4
        if problem["timing"] == "measured":
            shares = ", ".join(f"{share:.0%}" for share in copy_shares(problem, ceilings)) or "-"
            figures = [
                f"{problem['time_ms']:.3f}",
                *(times(problem["speedup"][x]) for x in ("eager", "compile")),
                shares,
            ]
            gains += filter(None, [problem["speedup"]["compile"]])
        rows.append((problem["problem"], problem["status"], *figures))
    count = f"{len(gains)} of the {len(summary['problems'])} ops that finished"
    headline = f"{times(geometric_mean(gains))} on the {summary['gpu']} (geomean of {count})" if gains else None
    return f"Measured on {setting(summary)}.\n\n{table(*rows)}", headline


def kernelbench(summary):
    rows, gains = [("Level", "Problems", "Verified", "Geomean", "Baseline missing", "Seconds with the card alone")], []
    for name, level in summary["levels"].items():
        if level["timing"] == "measured":
            held = fmean(
                [x["gpu_seconds"] for x in summary["problems"] if x["level"] == name and x["gpu_seconds"]] or [0]
            )
            figures = level["total"], level["correct"], times(level["geomean"]), len(level["baseline_missing"])
            rows.append((name, *figures, f"{held:.0f}"))
            gains.append(f"{times(level['geomean'])} on {level['total']} problems of level {name}")
    headline = f"`{summary['protocol']}`, {summary['gpu']}: {', '.join(gains)}" if gains else None
    return f"The `{summary['protocol']}` protocol, measured on {setting(summary)}.\n\n{table(*rows)}", headline


def figures(results):
    """For each table of the docs: its text and its headline for each batch."""
    found = {"sample-ops": [], "kernelbench": []}
    for path in (path for name in BATCHES for path in sorted(results.glob(f"*/{name}.json"))):
        summary = read(path)
        check_card(summary["gpu"])
        if summary["problems"] and path.stem == "sample-ops":
            found["sample-ops"].append(sample_ops(summary, read(path.with_name("ceilings.json"))))
        elif summary["problems"]:
            found["kernelbench"].append(kernelbench(summary))
    return found


def rewrite(path, mark, text):
    start, end = f"<!-- {mark} -->", "<!-- end -->"
    before, _, rest = path.read_text().partition(start)
    path.write_text(f"{before}{start}{text}{end}{rest.split(end, 1)[1]}")


def publish(archive=None, root=ROOT):
    results = root / "benchmarks/results"
    if archive:
        keep(archive, results)
    for mark, batches in figures(results).items():
        tables = "\n\n".join(text for text, _ in batches) or "**Not measured.**"
        rewrite(root / "docs/results.md", mark, f"\n\n{tables}\n\n")
        rewrite(root / "README.md", mark, "; ".join(filter(None, (line for _, line in batches))) or NOT_MEASURED)


if __name__ == "__main__":
    publish(*sys.argv[1:2])
    print("The tables are rewritten. Check the sentences that `git grep -i 'on a GPU'` finds against them.")
