// Writes CUPTI's records to a journal. capture/journal/gpu.py turns them into events.
#pragma once

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <unordered_map>

#include "cupti/records.h"
#include "journal/writer.h"

namespace kprof::cupti {

// The calls to record, by `call_key`.
using CallNames = std::unordered_map<uint64_t, std::string>;

inline uint64_t call_key(Kind kind, uint32_t callback) { return uint64_t(kind) << 32 | callback; }

class Translator {
 public:
  Translator(journal::Store& store, const CallNames& names) : store_(store), names_(names) {}

  void add(const void* record) {
    switch (*static_cast<const Kind*>(record)) {
      case Kind::kDriverCall:
      case Kind::kRuntimeCall: return add_call(*static_cast<const Call*>(record));
      case Kind::kKernel: return add_kernel(*static_cast<const Kernel*>(record));
      case Kind::kCopy: return add_copy(*static_cast<const Copy*>(record));
      case Kind::kPeerCopy: return add_copy(*static_cast<const PeerCopy*>(record));
      case Kind::kMemset: return add_memset(*static_cast<const Memset*>(record));
      case Kind::kSync: return add_wait(*static_cast<const Sync*>(record));
      case Kind::kEvent: return add_event(*static_cast<const Event*>(record));
      case Kind::kOverhead: return add_overhead(*static_cast<const Overhead*>(record));
    }
  }

  // CUPTI has handed over every call from before `until`, and has dropped so many more records.
  void note_delivery(int64_t until, uint64_t dropped) {
    write({raw_clock_ns(), dropped, until, 0, Phase::kInstant, Tag::kDelivery}, Key(), [] { return Description(); });
  }

 private:
  using Description = journal::Description;
  using Key = journal::Key;
  using Phase = journal::Phase;
  using Tag = journal::Tag;

  static constexpr size_t kLongestName = 32'000;

  // What differs from one record to the next is kept out of its description, so that those repeat.
  static int64_t number_of(uint32_t detail, uint32_t correlation) { return uint64_t{detail} << 32 | correlation; }

  template <class... Words>
  static Key key_of(Tag tag, Words... words) {
    Key key;
    key.add(uint64_t(tag)), (key.add(uint64_t(words)), ...);
    return key;
  }

  template <class Describe>
  void write(journal::Record record, Key key, Describe describe) {
    if (!writer_.write(store_, 0, record, key, describe)) store_.count_loss();
  }

  // A record that is not complete has no times. One from before the journal was opened is not its own.
  template <class Timed, class Describe>
  void write_slice(Tag tag, const Timed& timed, int64_t number, Key key, Describe describe) {
    if (timed.start < opened_at_ || timed.end < timed.start) return;
    write({static_cast<int64_t>(timed.end), timed.start, number, 0, Phase::kComplete, tag}, key, describe);
  }

  void add_call(const Call& call) {
    const auto name = names_.find(call_key(call.kind, call.callback));
    if (name == names_.end()) return;
    last_call_ = std::max(last_call_, call.end);
    write_slice(Tag::kRuntimeCall, call, number_of(call.thread, call.correlation),
                key_of(Tag::kRuntimeCall, name->first), [&] { return Description(name->second); });
  }

  // `describe` gives the name, and the arguments that only this sort of work has.
  template <class Work, class Describe>
  void write_work(Tag tag, const Work& work, Key key, Describe describe) {
    const Place& place = work.place;
    const uint32_t node = work.graph ? static_cast<uint32_t>(work.graph_node) : 0;
    const uint64_t first_node = work.graph ? work.graph_node - node : 0;
    for (const uint64_t word :
         {uint64_t{place.device} << 32 | place.context, uint64_t{place.stream} << 32 | work.graph, first_node}) {
      key.add(word);
    }
    const auto with_place = [&] {
      Description description = describe();
      description.add("device", Type::kInt, place.device), description.add("context", Type::kInt, place.context);
      description.add("stream", Type::kInt, place.stream);
      if (work.graph) {
        description.add("graph id", Type::kInt, work.graph);
        description.add("graph node id", Type::kInt, static_cast<int64_t>(first_node));
      }
      return description;
    };
    const int64_t number = number_of(node, work.correlation);
    if (work.start && work.end) return write_slice(tag, work, number, key, with_place);
    write({raw_clock_ns(), 0, number, static_cast<uint16_t>(tag), Phase::kInstant, Tag::kUnfinished}, key, with_place);
  }

  void add_kernel(const Kernel& kernel) {
    const std::string_view name = kernel.name ? kernel.name : "";
    const int64_t shared_bytes = int64_t{kernel.static_shared_bytes} + kernel.dynamic_shared_bytes;
    Key key = key_of(Tag::kKernel, kernel.registers, shared_bytes);
    key.add(name);
    for (int axis = 0; axis < 3; ++axis) key.add(uint64_t(kernel.grid[axis]) << 32 | uint32_t(kernel.block[axis]));
    write_work(Tag::kKernel, kernel, key, [&] {
      Description description(demangled(name));
      description.add("registers per thread", Type::kInt, kernel.registers);
      description.add("shared memory", Type::kInt, shared_bytes);
      description.add("grid", Type::kJson, listed(kernel.grid)),
          description.add("block", Type::kJson, listed(kernel.block));
      return description;
    });
  }

  // In place of a name, copies, memsets, waits and overheads have CUPTI's numbers for what they are.

  template <class AnyCopy>
  void add_copy(const AnyCopy& copy) {
    write_work(Tag::kCopy, copy, key_of(Tag::kCopy, copy.direction, copy.source, copy.target, copy.bytes), [&] {
      Description description(listed({copy.direction, copy.source, copy.target}));
      description.add("bytes", Type::kInt, static_cast<int64_t>(copy.bytes));
      return description;
    });
  }

  void add_memset(const Memset& memset) {
    write_work(Tag::kMemset, memset, key_of(Tag::kMemset, memset.memory, memset.bytes), [&] {
      Description description('[' + std::to_string(memset.memory) + ']');
      description.add("bytes", Type::kInt, static_cast<int64_t>(memset.bytes));
      return description;
    });
  }

  void add_wait(const Sync& sync) {
    const Key key = key_of(Tag::kWait, sync.type, sync.context, sync.stream);
    write_slice(Tag::kWait, sync, number_of(sync.event, sync.correlation), key, [&] {
      Description description('[' + std::to_string(sync.type) + ']');
      description.add("context", Type::kInt, sync.context);
      description.add("stream", Type::kInt, sync.stream == Sync::kNone ? int64_t{-1} : int64_t{sync.stream});
      return description;
    });
  }

  // It has no time of its own.
  void add_event(const Event& event) {
    const journal::Record record{static_cast<int64_t>(last_call_),
                                 0,
                                 number_of(event.event, event.correlation),
                                 0,
                                 Phase::kInstant,
                                 Tag::kCudaEvent};
    write(record, key_of(Tag::kCudaEvent, event.stream), [&] {
      Description description("");
      description.add("stream", Type::kInt, event.stream);
      return description;
    });
  }

  void add_overhead(const Overhead& overhead) {
    write_slice(Tag::kCuptiOverhead, overhead, 0, key_of(Tag::kCuptiOverhead, overhead.type),
                [&] { return Description('[' + std::to_string(overhead.type) + ']'); });
  }

  static std::string listed(const int32_t (&three)[3]) {
    return '[' + std::to_string(three[0]) + ',' + std::to_string(three[1]) + ',' + std::to_string(three[2]) + ']';
  }

  // A kernel with dynamic shapes is described again for each grid, and demangling takes microseconds.
  const std::string& demangled(std::string_view name) {
    const auto [entry, is_new] = demangled_.try_emplace(std::string(name));
    if (is_new) {
      const std::unique_ptr<char, void (*)(void*)> plain(
          name.substr(0, 2) == "_Z" ? abi::__cxa_demangle(entry->first.c_str(), nullptr, nullptr, nullptr) : nullptr,
          std::free);
      entry->second = (plain ? std::string_view(plain.get()) : name).substr(0, kLongestName);
    }
    return entry->second;
  }

  journal::Store& store_;
  const CallNames& names_;
  const uint64_t opened_at_ = raw_clock_ns();
  uint64_t last_call_ = opened_at_;
  journal::Writer writer_;
  std::unordered_map<std::string, std::string> demangled_;
};

}  // namespace kprof::cupti
