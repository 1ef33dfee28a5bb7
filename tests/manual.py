"""Checks the output that the manual shows against what a command prints."""

import re

from tests.support import ROOT

_NUMBER = r"[-+±]?\d[\d.,]*(?:e[-+]\d+)?"
_MEASURED = rf"{_NUMBER}(?: (?:ns|µs|ms|s)\b|%)|\br(?:_\d+)+|\b[tb]\d+\b"  # times, shares, and generated names
_IN_TABLES = rf"{_MEASURED}|(?<= ){_NUMBER}(?= |$)"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def _plain(text, is_exact):
    lines = text.splitlines()
    if not is_exact:
        is_table = re.compile(r"\S  +\S+  +\S+  +\S").search
        lines = [re.sub(_IN_TABLES if is_table(line) else _MEASURED, "#", line.replace(" ! ", "   ")) for line in lines]
    return [" ".join(line.split()) for line in lines]


def assert_shown(page, words, printed, *, is_exact=False):
    """Each line of the page's block that has these words is printed. Of a live job, measured figures may differ."""
    (block,) = (block for block in blocks(ROOT / page, "text") if words in block)
    whole = " ".join(_plain(printed, is_exact))
    # A line may be cut short, by the manual or to fit a width that depends on its figures.
    lines = [re.split(r"…|\.\.\.", line)[0][: None if is_exact else 70] for line in _plain(block, is_exact)]
    assert [line for line in lines if line not in whole] == [], printed
