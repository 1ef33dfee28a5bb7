"""The simplest converter that the perfetto package allows: no lanes, arrows or exact times."""

import json
import sys

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder


def main(source: str, target: str) -> None:
    with open(source, "rb") as file:
        events = [e for e in json.load(file)["traceEvents"] if e.get("ph") == "X" and e.get("cat") != "Trace"]
    builder = TraceProtoBuilder()
    tracks: dict[str, int] = {}
    for event in events:
        name = f"{event['pid']} {event['tid']}"
        if name not in tracks:
            descriptor = builder.add_packet().track_descriptor
            descriptor.name, descriptor.uuid = name, tracks.setdefault(name, len(tracks) + 1)
        for kind, time in ((TrackEvent.TYPE_SLICE_BEGIN, 0), (TrackEvent.TYPE_SLICE_END, event["dur"])):
            packet = builder.add_packet()
            packet.timestamp, packet.trusted_packet_sequence_id = int((event["ts"] + time) * 1000), 1
            packet.track_event.type, packet.track_event.track_uuid = kind, tracks[name]
            if kind == TrackEvent.TYPE_SLICE_BEGIN:
                packet.track_event.name = event["name"]
                for key, value in event.get("args", {}).items():
                    packet.track_event.debug_annotations.add(name=key, string_value=str(value))
    with open(target, "wb") as output:
        output.write(builder.serialize())
    print(len(events))


if __name__ == "__main__":
    main(*sys.argv[1:])
