"""Check that Perfetto reads from a .pftrace what a well-formed Chrome JSON trace holds."""

from __future__ import annotations

import argparse
import gzip
import json
import re
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any

from .sql import PerfettoSQL

Event = dict[str, Any]
Slice = tuple[str, int, int]  # name, start in ns, duration in ns

DEVICE_CATEGORIES = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
LAUNCH_CATEGORIES = {"cuda_runtime", "cuda_driver", "runtime"}
_SILENT_LOSS_SQL = """
    select name, value from stats where value != 0
    and name in ('tokenizer_skipped_packets', 'track_event_tokenizer_errors')
"""
_ARROWS_SQL = """
    select a.ts as launch, b.name, b.ts, b.dur from flow
    join slice a on a.id = slice_out join slice b on b.id = slice_in
"""
_ARGUMENTS_SQL = """
    select flat_key, sum(uses) as uses
    from (select distinct arg_set_id, flat_key from args)
    join (select arg_set_id, count(*) as uses from slice group by 1) using (arg_set_id)
    group by 1
"""


def read_document(path: Path) -> dict[str, Any]:
    """Parse a trace, keeping every decimal digit of its times."""
    data = path.read_bytes()
    document = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data, parse_float=Decimal)
    return {"traceEvents": document} if isinstance(document, list) else dict(document)


def timed_events(document: dict[str, Any]) -> list[Event]:
    """Return complete events and closed begin/end pairs, without the profiler's own span."""
    timed = [e for e in document["traceEvents"] if e.get("ph") == "X" and e.get("cat") != "Trace"]
    edges = [e for e in document["traceEvents"] if e.get("ph") in ("B", "E")]
    stacks: dict[tuple[str, str], list[Event]] = {}
    for edge in sorted(edges, key=lambda e: _ns(e["ts"])):
        stack = stacks.setdefault((str(edge.get("pid")), str(edge.get("tid"))), [])
        if edge["ph"] == "B":
            stack.append(edge)
        elif stack:
            begin = stack.pop()
            timed.append({**begin, "dur": Decimal(edge["ts"]) - Decimal(begin["ts"])})
    return [e for e in timed if e.get("name") and _ns(e["ts"]) > 0 and _ns(e.get("dur", -1)) >= 0]


def faults(source: Path, converted: Path) -> list[str]:
    """Describe each way in which the converted trace differs from its source."""
    events = timed_events(read_document(source))
    with PerfettoSQL(converted) as trace:
        stats = trace.errors() + trace.query(_SILENT_LOSS_SQL)
        slices = [(r["name"], r["ts"], r["dur"]) for r in trace.query("select name, ts, dur from slice")]
        arrows = trace.query(_ARROWS_SQL)
        arguments = trace.query(_ARGUMENTS_SQL)

    wanted = [_slice(event) for event in events]
    shift = common_shift(wanted, slices)
    found = Counter((name, start - shift, duration) for name, start, duration in slices)
    drawn = Counter((r["launch"] - shift, (r["name"], r["ts"] - shift, r["dur"])) for r in arrows)
    kept = [(_letters(r["flat_key"]), r["uses"]) for r in arguments]
    lost_keys = Counter(
        {
            key: count - sum(uses for name, uses in kept if key in name)
            for key, count in _argument_counts(events).items()
        }
    )
    missing: dict[str, Counter[Any]] = {
        "slices missing or altered": Counter(wanted) - found,
        "launch arrows missing": _launch_arrows(events) - drawn,
        "arguments missing": +lost_keys,
    }
    return [f"Perfetto reports {row['name']} = {row['value']}" for row in stats] + [
        f"{lost.total()} {what}, such as {str(next(iter(lost)))[:100]}" for what, lost in missing.items() if lost
    ]


def common_shift(wanted: list[Slice], found: list[Slice]) -> int:
    """Return the one offset by which the converter moved the timeline."""
    first: dict[tuple[str, int], int] = {}
    for name, start, duration in sorted(found, key=lambda s: -s[1]):
        first[name, duration] = start
    votes = Counter(first[name, duration] - start for name, start, duration in wanted if (name, duration) in first)
    return votes.most_common(1)[0][0] if votes else 0


def _launch_arrows(events: list[Event]) -> Counter[tuple[int, Slice]]:
    """Pair device work with its launch, where one call alone launched it and came first."""
    launches: dict[object, list[int]] = {}
    for event in events:
        if _category(event) in LAUNCH_CATEGORIES and _correlation(event) is not None:
            launches.setdefault(_correlation(event), []).append(_ns(event["ts"]))
    work = ((launches.get(_correlation(e), []), _slice(e)) for e in events if _category(e) in DEVICE_CATEGORIES)
    return Counter((starts[0], run) for starts, run in work if len(starts) == 1 and starts[0] < run[1])


def _argument_counts(events: list[Event]) -> Counter[str]:
    pairs = (pair for event in events for pair in (event.get("args") or {}).items())
    return Counter(_letters(key) for key, value in pairs if _has_content(value))


def _has_content(value: object) -> bool:
    if isinstance(value, (list, dict)):
        return any(map(_has_content, value.values() if isinstance(value, dict) else value))
    return value not in (None, "")


def _slice(event: Event) -> Slice:
    return event["name"], _ns(event["ts"]), _ns(event["dur"])


def _ns(microseconds: Decimal | int | str) -> int:
    return round(Decimal(microseconds) * 1000)


def _category(event: Event) -> str:
    return str(event.get("cat", "")).lower()


def _correlation(event: Event) -> object:
    return (event.get("args") or {}).get("correlation")


def _letters(key: str) -> str:
    """Drop the punctuation that Perfetto rewrites in argument names."""
    return re.sub(r"[^a-z0-9]", "", key.lower())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="Chrome JSON, gzipped or not")
    parser.add_argument("converted", type=Path)
    options = parser.parse_args()
    found = faults(options.source, options.converted)
    print("\n".join(found) or "exact")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
