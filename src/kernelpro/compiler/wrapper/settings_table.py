"""The settings that a guard compares a model with, as the text of a Python dict."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from kernelpro.compiler.lower.library import literal
from kernelpro.compiler.wrapper.naming import snake_case
from kernelpro.compiler.wrapper.text import LINE, Names, call_lines, indented


def settings_table(name: str, settings: dict[Any, Any], names: Names) -> str:
    """The assignment to `name`, after those of the parts that it has several times, such as a repeated layer."""
    shared, assignments = dict[str, str](), list[str]()
    counts = Counter(_distinct_parts(settings, set()))

    def lines(opening: str, part: Any, closing: str, depth: int) -> list[str]:
        if not isinstance(part, dict | list | tuple):
            return [opening + _literal(part) + closing]
        if isinstance(part, dict) and counts[key := repr(part)] > 1 and opening != f"{shared.get(key)} = ":
            if key not in shared:
                shared[key] = names.fresh(f"{title_of(part).upper()}_SETTINGS")
                assignments.append("\n".join(lines(f"{shared[key]} = ", part, "", 0)))
            return [opening + shared[key] + closing]
        pairs = (
            [(f"{_literal(k)}: ", x) for k, x in part.items()] if isinstance(part, dict) else [("", x) for x in part]
        )
        items = [lines(label, item, "", depth + 1) for label, item in pairs]
        start, end = "{}" if isinstance(part, dict) else "[]" if isinstance(part, list) else "()"
        if all(len(item) == 1 and len(item[0]) < LINE // 2 for item in items) and not (start == "(" and len(part) == 1):
            return call_lines(opening + start, [item[0] for item in items], end + closing, indent=4 * depth)
        inner = [line for item in items for line in (*item[:-1], item[-1] + ",")]
        if len(inner) == 1 and len(line := opening + start + inner[0] + end + closing) + 4 * depth < LINE:
            return [line]
        return [opening + start, *indented(inner), end + closing]

    last = "\n".join(lines(f"{name} = ", settings, "", 0))
    return "\n".join([*assignments, last])


def _distinct_parts(part: Any, seen: set[str]) -> Iterator[str]:
    """Each dict, once for each place that the text would have it."""
    if isinstance(part, dict):
        yield (key := repr(part))
        if key in seen:
            return
        seen.add(key)
    for item in part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ():
        yield from _distinct_parts(item, seen)


def title_of(part: dict[Any, Any]) -> str:
    """The name of the class or the function that it describes."""
    words = re.findall(r"[A-Za-z_]\w*", part.get("is", "<a part>"))
    return snake_case(words[min(1, len(words) - 1)])


def _literal(value: Any) -> str:
    text = literal(value)
    return text.replace("'", '"') if '"' not in text and "\\" not in text else text
