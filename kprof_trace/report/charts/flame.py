"""The flame graph. The page has the whole tree, and hands plotly.js only what is wide enough to see."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kprof_trace.analysis.index import WorkKind
from kprof_trace.analysis.inspect.chart_data import Owner
from kprof_trace.analysis.summary.groups import no_owner
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.report.charts.chart import COLOURS, Chart
from kprof_trace.report.groups_page import HOW_TO_RECORD
from kprof_trace.util.choices import By
from kprof_trace.util.text import printable

_KERNELS = {WorkKind.COMPUTE: "compute kernel", WorkKind.COMMUNICATION: "communication kernel", WorkKind.COPY: "copy"}


def chart(root: Owner, short: ShortNames, scope: str) -> Iterator[Chart]:
    if not root.total_ns:
        return
    names: dict[tuple[str, str], int] = {}
    kinds: dict[str, int] = {}

    def node(owner: Owner) -> list[Any]:
        """Encode a node for `flame.js`: name, kind, nanoseconds, kernel runs, and its children, longest first."""
        kind = str(owner.grouping or "all") if owner.kind is None else _KERNELS[owner.kind]
        inside = sorted(owner.inside.values(), key=lambda one: (-one.total_ns, one.name))
        title = short(owner.name) if owner.grouping is By.KERNEL else owner.name
        if owner.class_name not in owner.name:
            title += f" ({owner.class_name})"
        name = names.setdefault((title, owner.name), len(names))
        return [name, kinds.setdefault(kind, len(kinds)), owner.total_ns, owner.runs, list(map(node, inside))]

    tree = node(root)
    data = {
        "tree": tree,
        "names": [[printable(name) for name in dict.fromkeys(pair)] for pair in names],
        "kinds": [[kind, COLOURS.get(kind.partition(" ")[0], COLOURS["module"])] for kind in kinds],
    }
    levels = [f"{kind}s" for kind in (By.MODULE, By.RANGE, By.OPERATOR) if kind in kinds]
    title = f"{', '.join(levels)} and kernels".capitalize() if levels else "Kernels"
    caption = f"Width is the time of kernels and copies{scope}. Click to go deeper."
    if By.MODULE not in kinds:
        caption += f" {HOW_TO_RECORD[By.MODULE]}"
    elif (By.MODULE, no_owner(By.MODULE)) in root.inside:
        caption += f" {no_owner(By.MODULE)} was launched outside every module, as a loss is, or before the trace began."
    yield Chart("flame", title, caption, [data], height=260)
