// Owns this process's journals, and lets Python open, write, read and close them.
#include "journal/journals.h"

#include <signal.h>

#include <array>

#include "journal/backup.h"
#include "journal/reader.h"
#include "sampling/crashes.h"

namespace kprof {
namespace journal {
namespace {

// A thread may write until the process is gone, so none of these is ever destroyed.
struct Stores {
  Heap heap, values, capture;
  Ring ring;
  std::shared_ptr<Mapping> ring_file;
  std::shared_ptr<Backup> backup;
  Writer shared_writer, capture_writer;

  std::array<LeasingStore*, 4> all() { return {&heap, &ring, &values, &capture}; }  // in the order of `Slot`
}& stores = *new Stores;

thread_local Writer own_writers[2];
thread_local uint32_t known_tid = 0;  // saves a system call for each record

Heap& heap_of(Slot slot) {
  require(slot != Slot::kRing, "the ring is no heap");
  return slot == Slot::kHeap ? stores.heap : slot == Slot::kValues ? stores.values : stores.capture;
}

// Chunks on their way from a store or a file to the reader. Python only passes them on.
struct Chunks {
  Mappings memory;
};

nb::object as_array(const std::shared_ptr<Mapping>& mapping) {
  using Owner = std::shared_ptr<Mapping>;
  const nb::capsule owner(new Owner(mapping), [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
  return nb::cast(nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(mapping->data, {mapping->bytes}, owner));
}

std::shared_ptr<Mapping> map(size_t bytes, int descriptor = -1) {
  if (auto mapping = Mapping::make(bytes, descriptor)) return mapping;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

// If the ring's file is truncated, or deleted from another host, the next write to it raises SIGBUS.
std::atomic<const Mapping*> guarded_file = nullptr;
struct sigaction earlier_bus_action;

void on_bus_error(int number, siginfo_t* info, void*) {
  const Mapping* file = guarded_file;
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  if (file && address - reinterpret_cast<uintptr_t>(file->data) < file->bytes) return file->detach();
  if (earlier_bus_action.sa_handler == SIG_DFL) crashes::tell(number);
  sigaction(number, &earlier_bus_action, nullptr);
  raise(number);
}

void guard(const Mapping* file) {
  struct sigaction action;
  sigaction(SIGBUS, nullptr, &action);
  const bool is_installed = action.sa_flags & SA_SIGINFO && action.sa_sigaction == on_bus_error;
  guarded_file = file;
  if (!file && is_installed) sigaction(SIGBUS, &earlier_bus_action, nullptr);
  if (!file || is_installed) return;
  earlier_bus_action = action;
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, nullptr);
}

void close_buffer() {
  stores.ring.close();
  if (stores.ring_file) guard(nullptr);
  stores.ring_file = nullptr;
  if (stores.backup) std::exchange(stores.backup, nullptr)->stop();
}

nb::object open_ring(int descriptor, size_t bytes) {
  close_buffer();
  const auto file = stores.ring_file = map(bytes, descriptor);
  guard(file.get());
  stores.ring.open(file);
  std::thread([file] {
    while (stores.ring.beat(file.get())) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }).detach();
  return as_array(file);
}

nb::object open_backup(nb::bytes path, nb::bytes first_chunk) {
  require(first_chunk.size() <= Chunk::kBytes, "the header is longer than a chunk");
  close_buffer();
  const auto first = map(Chunk::kBytes);
  std::memcpy(first->data, first_chunk.c_str(), first_chunk.size());
  stores.backup = Backup::start(path.c_str(), first, stores.heap);
  return as_array(first);
}

void lock_all() {
  for (LeasingStore* store : stores.all()) store->mutex.lock();
}

void unlock_all() {
  for (LeasingStore* store : stores.all()) store->mutex.unlock();
}

// A forked child leaves its parent's file alone. The backup's thread is gone, and may have held its lock.
void close_all_in_child() {
  for (LeasingStore* store : stores.all()) store->forget_writers();
  unlock_all();
  known_tid = 0;
  if (stores.backup) new std::shared_ptr(std::exchange(stores.backup, nullptr));
  close_buffer();
  stores.heap.set_backed_up(false);
  stores.heap.close(), stores.values.close();
}

// The job may be writing meanwhile. So the count of records is read before them, and the chunk must be in the same use
// afterwards.
Chunks copy_chunks(nb::callable read, size_t count, int64_t since) {
  const auto copy = [&](void* target, size_t size, size_t offset) {
    const auto bytes = nb::cast<nb::bytes>(read(size, offset));
    std::memcpy(target, bytes.c_str(), std::min(size, bytes.size()));
  };
  Chunks chunks;
  for (size_t offset = Chunk::kBytes; offset <= count * Chunk::kBytes; offset += Chunk::kBytes) {
    const auto memory = map(Chunk::kBytes);
    Chunk &chunk = *memory->chunk(), afterwards{};
    copy(&chunk, sizeof chunk, offset);
    if (!chunk.serial || (0 < chunk.retired_at && chunk.retired_at < since)) continue;
    copy(chunk.records(), Chunk::kBytes - sizeof chunk, offset + sizeof chunk);
    copy(&afterwards, sizeof afterwards, offset);
    if (afterwards.serial == chunk.serial) chunks.memory.push_back(memory);
  }
  return chunks;
}

nb::tuple read_chunks(Pool& pool, Chunks& chunks, Input<uint64_t> still_open, int version, int64_t began_at,
                      int64_t until) {
  Mappings memory = std::exchange(chunks.memory, {});
  Calls calls =
      alone(pool, [&] { return Reader(pool, version, began_at, until).read(std::move(memory), span(still_open)); });
  nb::dict columns;
  const auto give = [&](const char* name, auto& column) { columns[name] = to_numpy(std::move(column)); };
  give("start", calls.start), give("end", calls.end), give("is_open", calls.is_open), give("id", calls.id);
  give("tag", calls.tag), give("phase", calls.phase), give("name", calls.name), give("args", calls.args);
  give("number", calls.number), give("stream", calls.stream);
  give("thread", calls.thread), give("torch_thread", calls.torch_thread);
  return nb::make_tuple(columns, calls.torn);
}

template <class Enum>
void bind_enum(nb::module_& module, const char* name, std::initializer_list<std::pair<const char*, Enum>> members) {
  nb::enum_<Enum> bound(module, name, nb::is_arithmetic());
  for (const auto& [title, value] : members) bound.value(title, value);
}

void bind_layout(nb::module_& module) {
  module.attr("LAYOUT_VERSION") = kVersion;
  module.attr("CHUNK_BYTES") = Chunk::kBytes;
  module.attr("RECORD_BYTES") = sizeof(Record);
  module.attr("MAGIC_BYTES") = sizeof FileHeader::magic;
  module.attr("TIME_LIMIT") = Reader::kTimeLimit;
  module.attr("ASLEEP") = int{kAsleep}, module.attr("MAIN_THREAD") = int{kMainThread};
  nb::list fields;
#define KPROF_LIST(name) fields.append(#name);
  KPROF_HEADER_FIELDS(KPROF_LIST)
#undef KPROF_LIST
  module.attr("HEADER_FIELDS") = fields;

  // clang-format off
  bind_enum<Slot>(module, "Slot",
                  {{"HEAP", Slot::kHeap}, {"RING", Slot::kRing}, {"VALUES", Slot::kValues}, {"CAPTURE", Slot::kCapture}});
  bind_enum<Phase>(module, "Phase", {
      {"BEGIN", Phase::kBegin}, {"END", Phase::kEnd}, {"COMPLETE", Phase::kComplete}, {"INSTANT", Phase::kInstant}});
  bind_enum<Tag>(module, "Tag", {
      {"OPERATOR", Tag::kOperator}, {"TORCH_RANGE", Tag::kTorchRange}, {"ANNOTATION", Tag::kAnnotation},
      {"GC", Tag::kGc}, {"COUNTER", Tag::kCounter}, {"STEP", Tag::kStep}, {"DEVICE_STEP", Tag::kDeviceStep},
      {"PAUSE", Tag::kPause}, {"SAVE", Tag::kSave}, {"RUNTIME_CALL", Tag::kRuntimeCall}, {"KERNEL", Tag::kKernel},
      {"LINE", Tag::kLine}, {"IMPORT", Tag::kImport}, {"STACK", Tag::kStack}, {"READING", Tag::kReading},
      {"ENDING", Tag::kEnding}, {"ALLOCATION", Tag::kAllocation}, {"TOTALS", Tag::kTotals}, {"HELD", Tag::kHeld},
      {"OUT_OF_MEMORY", Tag::kOutOfMemory}, {"CAPACITY", Tag::kCapacity}, {"COPY", Tag::kCopy},
      {"MEMSET", Tag::kMemset}, {"UNFINISHED", Tag::kUnfinished}, {"WAIT", Tag::kWait}, {"CUDA_EVENT", Tag::kCudaEvent},
      {"CUPTI_OVERHEAD", Tag::kCuptiOverhead}, {"DELIVERY", Tag::kDelivery}, {"GPU_UNSEEN", Tag::kGpuUnseen}});
  module.attr("TOTALS_UNIT") = kTotalsUnit;
  bind_enum<WatchEvent>(module, "WatchEvent", {
      {"BEGIN", WatchEvent::kBegin}, {"END", WatchEvent::kEnd}, {"FAILURE", WatchEvent::kFailure}});
  bind_enum<WatchAnswer>(module, "WatchAnswer", {
      {"IGNORE", WatchAnswer::kIgnore}, {"FOLLOW", WatchAnswer::kFollow}, {"FOLLOW_ALONE", WatchAnswer::kFollowAlone}});
  // clang-format on
}

}  // namespace

Store& store_of(Slot slot) { return *stores.all()[static_cast<size_t>(slot)]; }

std::function<void()> backup_saver() {
  return [backup = stores.backup] {
    if (backup) backup->catch_up(std::chrono::milliseconds(200));
  };
}

Description describe(nb::handle name, nb::handle args) {
  nb::object owners[2];
  Description description(to_utf8(name, owners[0]));
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(args.ptr(), &at, &key, &value);) {
    const std::string_view title = to_utf8(key, owners[0]);
    visit_value(value, owners[1], [&](Type type, auto content) { description.add(title, type, content); });
  }
  return description;
}

void write(Slot slot, Record record, const Description& description) {
  // In the heap, all threads share one writer under the GIL where they can. A chunk for each would cost a server 8 KB
  // for every short-lived thread. In the ring, a thread that hangs must keep a chunk of its own.
  const bool needs_thread =
      record.tag == Tag::kOperator || record.tag == Tag::kTorchRange || record.tag == Tag::kRuntimeCall;
  Writer& shared = slot == Slot::kCapture ? stores.capture_writer : stores.shared_writer;
  Writer& writer = slot == Slot::kRing ? own_writers[0] : needs_thread ? own_writers[1] : shared;
  if (record.has_thread() && record.number < 0) record.number = known_tid ? known_tid : known_tid = this_thread_id();
  const Key key = description.bytes.empty() ? Key() : Key(description.bytes);
  Store& store = store_of(slot);
  const auto describe = [&]() -> const Description& { return description; };
  if (!writer.write(store, 0, record, key, describe)) store.count_loss();
}

}  // namespace journal

void bind_journals(nb::module_& module) {
  using namespace journal;
  pthread_atfork(lock_all, unlock_all, close_all_in_child);
  bind_layout(module);
  nb::class_<Chunks>(module, "Chunks");
  module.def("store_address", [](Slot slot) { return reinterpret_cast<uintptr_t>(&store_of(slot)); });
  module.def("write_record", [](Slot slot, Tag tag, int64_t start, int64_t end, int64_t number, uint16_t stream,
                                nb::str name, nb::dict args) {
    const journal::Record record{end, static_cast<uint64_t>(start), number, stream, journal::Phase::kComplete, tag};
    write(slot, record, describe(name, args));
  });
  module.def("copy_chunks", &copy_chunks);
  module.def("read_chunks", &read_chunks);

  module.def("follow_capture", [](uintptr_t function) {
    note_boundary();
    flush_line();
    count_nodes = reinterpret_cast<void (*)()>(function);
  });
  module.def("open_heap", [](Slot slot) { heap_of(slot).open(); });
  module.def("close_heap", [](Slot slot) { heap_of(slot).close(); });
  module.def("count_records", [](Slot slot) { return heap_of(slot).count_records(); });
  module.def("drain_heap",
             [](Slot slot) { return nb::make_tuple(Chunks{heap_of(slot).drain()}, heap_of(slot).take_lost()); });

  module.def("open_ring", &open_ring);
  module.def("open_backup", &open_backup);
  module.def("close_buffer", &close_buffer);
  module.def("catch_up_backup", [](double seconds) {
    const auto backup = stores.backup;
    const nb::gil_scoped_release release;
    if (backup) backup->catch_up(std::chrono::duration<double>(seconds));
  });
}

}  // namespace kprof
