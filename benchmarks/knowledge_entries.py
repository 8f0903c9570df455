"""Execute the shipped entries that have changed, or all, and record which passed. Only those are shipped.

python benchmarks/knowledge_entries.py [--all]
"""

import argparse
import json

from kernelpro.knowledge.admission import PASSED, shipped_entries, written_entries
from kernelpro.knowledge.execution import failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    passed = [] if parser.parse_args().all else list(shipped_entries())
    written = written_entries()
    waiting = [entry for entry in written if entry not in passed]
    for entry, reason in zip(waiting, failures(waiting), strict=True):
        print(f"{entry.name}: {reason or 'passed'}")
        passed += [] if reason else [entry]
    PASSED.write_text(json.dumps({entry.name: entry.digest for entry in written if entry in passed}, indent=2) + "\n")
    print(f"{len(passed)} of {len(written)} entries have passed")
    raise SystemExit(len(passed) < len(written))


if __name__ == "__main__":
    main()
