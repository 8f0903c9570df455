"""Measure this card's copy bandwidth and matmul rates, and write them to ceilings.json.

python benchmarks/ceilings.py
"""

import json
from pathlib import Path

import torch

from kernelpro.hardware import default_target
from kernelpro.profilers.ceilings import with_measured_ceilings

if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("not measured: this benchmark needs a GPU")
    card = with_measured_ceilings(default_target())
    rates = {name: card.tflops[name] for name in ("fp32", "tf32", "fp16")}
    text = json.dumps({"gpu": torch.cuda.get_device_name(), "copy_tbps": card.copy_tbps, "tflops": rates}, indent=1)
    Path("ceilings.json").write_text(text)
    print(text)
