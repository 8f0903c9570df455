"""Read the plans and move names that release 0.1.0 stored, in run databases, knowledge bases and entry files."""

from __future__ import annotations

import json

from kernelpro.records import MOVE_JOINER

MOVES = {
    "generate-product": "generate-matmul",
    "exact-products": "exact-matmuls",
    "turn-operands": "transposed-loads",
    "longer-step": "larger-block-k",
    "shorter-step": "smaller-block-k",
    "fewer-rows": "halve-block-m",
    "fewer-columns": "halve-block-n",
    "less-depth": "halve-block-k",
    "more-rows": "double-block-m",
    "more-columns": "double-block-n",
    "more-depth": "double-block-k",
}
FIELDS = {
    "rows": "block_m",
    "cols": "block_n",
    "depth": "block_k",
    "warps": "num_warps",
    "stages": "num_stages",
    "programs": "persistent_programs",
    "turns": "transposed_loads",
    "exact_products": "exact_matmuls",
}


def migrated_move(name: str) -> str:
    """`name` may be several moves that were applied together."""
    return MOVE_JOINER.join(MOVES.get(part, part) for part in name.split(MOVE_JOINER))


def migrated_plan(text: str) -> str:
    """The same text unless it has an old name. Text that is no plan is left for the compiler to refuse."""
    try:
        plan = json.loads(text, object_hook=lambda fields: {_migrated_key(key): x for key, x in fields.items()})
    except ValueError:
        return text
    return text if plan == json.loads(text) else json.dumps(plan, separators=(",", ":"))


def _migrated_key(key: str) -> str:
    """A field's name, or a kernel's key, of which the last word says that it has a matmul."""
    return f"{key.removesuffix(' product')} matmul" if key.endswith(" product") else FIELDS.get(key, key)
