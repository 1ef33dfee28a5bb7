"""The pickle that `torch.cuda.memory._dump_snapshot` writes."""

from __future__ import annotations

import re

from kprof_trace.formats.input_file import InputFile
from kprof_trace.formats.protocol import Format, Match, lazy

# A dict whose first key is one of a snapshot's.
_START = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\}.{1,12}(segments|device_traces|allocator_settings)", re.DOTALL)


def _recognise(file: InputFile) -> Match:
    return Match.YES if _START.match(file.head) else Match.NO


FORMAT = Format("a torch memory snapshot", _recognise, lazy("snapshot.reader.read"))
