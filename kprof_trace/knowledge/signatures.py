"""Tells when two profilers mean the same kernel. Each turns a C++ symbol into a name in its own way."""

from __future__ import annotations

import re

_REWRITES = (
    (re.compile(r"\bvoid (?=[\w(<])|\.kd$| \[clone \.kd\]$|(<unnamed>|\(anonymous namespace\))::|\bconst\b"), ""),
    (re.compile(r" \(instance (\d+)\)"), r"#\1"),
    (re.compile(r"\btrue\b"), "1"),
    (re.compile(r"\bfalse\b"), "0"),
    (re.compile(r"\b(\d+)(?:ul{0,2}|l{1,2})\b"), r"\1"),
    (re.compile(r"[][{} ]"), ""),
)
_CPP = re.compile(r"\w[<(]|\.kd$")


def signature_of(kernel: str) -> str:
    """Return the name and the template arguments, without what stands in parentheses: parameters and casts."""
    if not _CPP.search(kernel):
        return kernel
    for pattern, replacement in _REWRITES:
        kernel = pattern.sub(replacement, kernel)
    kept, depth = [], 0
    for piece in re.split(r"([()])", kernel):
        depth += piece == "("
        kept += [piece] if depth <= 0 else []
        depth -= piece == ")"
    return "".join(kept)
