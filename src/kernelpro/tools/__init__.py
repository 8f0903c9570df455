"""Rules over evidence. A package adds its own through the `kernelpro.tools` entry point: see docs/profiling.md."""

from kernelpro.profilers.readers.evidence import Evidence
from kernelpro.tools.diagnosis import advise, catalogue, raw_metrics
from kernelpro.tools.rule import Symptom, Tool, tool

__all__ = ["Evidence", "Symptom", "Tool", "advise", "catalogue", "raw_metrics", "tool"]
