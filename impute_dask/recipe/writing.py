"""Writes parts of a recipe as YAML that reads back the same."""

import re
from typing import Any

_LONGEST_PLAIN_KEY = 1_000
"""YAML needs a longer key marked with a question mark."""


def printable(text: str) -> str:
    """YAML refuses some characters and takes others for line breaks, even in a comment."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def entry(name: str, value: Any) -> str:
    key, text = flow(name), flow(value)
    return f"{key}: {text}" if len(key) < _LONGEST_PLAIN_KEY else f"? {key}\n: {text}"


def flow(value: Any) -> str:
    """A value in YAML's flow style, on one line."""
    if isinstance(value, dict):
        return f"{{{', '.join(entry(*pair).replace(chr(10), ' ') for pair in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if re.fullmatch(r"-?\w[\w.]*", value, re.ASCII) and value.lower() != "null":
        return value
    return '"' + printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'
