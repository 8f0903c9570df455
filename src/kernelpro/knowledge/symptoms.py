"""What is wrong with a node, in the words by which entries are filed and found."""

from __future__ import annotations

import re

from kernelpro.knowledge.retrieval import Query
from kernelpro.records import Finding, Node


def pressing(node: Node) -> list[Finding]:
    """Why it was rejected, or else the three findings that matter most."""
    errors = [finding for finding in node.verdict.findings if finding.severity == "error"]
    others = [finding for finding in (*node.findings, *node.verdict.findings) if finding.kernel or finding.saving_ms]
    return list({finding.rule: finding for finding in reversed(errors or others[:3])}.values())[::-1]


def ops_of(node: Node) -> list[str]:
    """The words in the names of the kernels at fault, which say what they compute."""
    names = [finding.kernel for finding in pressing(node) if finding.kernel]
    names = names or re.findall(r"@triton\.jit\s+def (\w+)", node.candidate.source)
    return list(dict.fromkeys(word for name in names for word in re.findall(r"[a-z]{2,}", name) if word != "kernel"))


def apis_of(node: Node) -> list[str]:
    called = re.findall(r"\b((?:tl|libdevice)\.\w+)\(", node.candidate.source)
    return sorted(set(called) - {"tl.load", "tl.store", "tl.arange", "tl.program_id"})


def errors_of(node: Node) -> list[str]:
    """What a compiler or Python said when the candidate crashed."""
    return [finding.message for finding in pressing(node) if node.verdict.crashed and not finding.kernel]


def query_for(node: Node) -> Query:
    findings = pressing(node)
    names = [*(finding.rule for finding in findings), *ops_of(node), *apis_of(node), *errors_of(node)]
    return Query(" ".join(names), " ".join(f"{finding.rule}: {finding.message}" for finding in findings))
