"""What Radon and Ruff say of a generated file. Neither runs it."""

from __future__ import annotations

import ast
import json
import subprocess
import sys
from importlib.util import find_spec

from kernelpro.records import how_to_install

RUFF_RULES = {
    "maintainability findings": "C90,PLR09,SIM,ERA,ARG001,F401,F841",
    "reliability findings": "F5,F6,F7,F81,F82,B,PLE",
    "security findings": "S102,S103,S104,S105,S106,S107,S108,S110,S112,S113,S2,S3,S5,S6,S7",  # Bandit's, less `assert`
}
METRICS = ("lines of code", "cyclomatic complexity", "maintainability index", *RUFF_RULES)
MISSING = f"The code was not analysed: {how_to_install('quality')}"


def are_installed() -> bool:
    return all(map(find_spec, ("radon", "ruff")))


def measure(code: str) -> dict[str, float]:
    """Empty if there is no code that parses, or no analyser."""
    if not (code.strip() and are_installed()):
        return {}
    from radon.metrics import mi_visit
    from radon.raw import analyze
    from radon.visitors import ComplexityVisitor

    try:
        complexity = ComplexityVisitor.from_ast(ast.parse(code)).total_complexity
        sizes = [analyze(code).sloc, complexity, mi_visit(code, multi=True)]
    except (SyntaxError, ValueError, RecursionError):
        return {}
    return dict(zip(METRICS, [*sizes, *(_count(code, rules) for rules in RUFF_RULES.values())], strict=True))


def _count(code: str, rules: str) -> int:
    options = ["--isolated", "--no-cache", "--ignore-noqa", "--exit-zero", "--output-format=json", f"--select={rules}"]
    command = [sys.executable, "-P", "-m", "ruff", "check", *options, "-"]
    return len(json.loads(subprocess.run(command, input=code.encode(), capture_output=True, check=True).stdout))
