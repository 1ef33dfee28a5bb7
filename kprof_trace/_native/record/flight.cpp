// Maps the flight recorder's file, and writes to it what comes from Python. The GIL guards this.
#include "record/flight.h"

#include <chrono>
#include <thread>
#include <unordered_map>
#include <vector>

#include "record/stores.h"

namespace kprof {
namespace flight {
namespace {

struct Entry {
  uint64_t call;
  unsigned long thread;
};

journal::Ring* ring = nullptr;
size_t ring_bytes = 0;
PyObject* spell = nullptr;  // (name, args) -> a range's text
uint64_t last_call = 0;     // small numbers, unlike the addresses by which operators are known
std::unordered_map<const void*, std::vector<Entry>> entered;

void write(journal::Record record, std::string_view text) {
  static thread_local journal::Writer writer;
  journal::Key key;
  if (!text.empty()) key.add(text);
  const auto session = reinterpret_cast<uintptr_t>(ring);
  if (ring && !writer.write(*ring, session, 0, record, key, [&] { return std::string(text); })) ++ring->lost;
}

void write_range(journal::Phase phase, uint64_t call, nb::handle name, nb::handle args) {
  const auto text = nb::cast<nb::bytes>(nb::handle(spell)(name, args));
  write({raw_clock_ns(), call, -1, 0, phase}, {text.c_str(), text.size()});
}

// Tells a later reader how long a job that was killed had hung. This needs no GIL, and ends with `detach`.
void beat(journal::Ring* own) {
  for (; own->capacity; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    const int64_t before = raw_clock_ns();
    const std::chrono::nanoseconds unix_time = std::chrono::system_clock::now().time_since_epoch();
    own->alive_at = raw_clock_ns();
    if (own->alive_at - before < 20'000) own->unix_offset = unix_time.count() - (before + own->alive_at) / 2;
  }
}

// A thread may still hold a chunk, so the addresses stay valid for good. They just no longer lead to the file.
void detach() {
  if (!ring) return;
  constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  mmap(std::exchange(ring, nullptr), ring_bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
}

uintptr_t attach(int descriptor, size_t bytes, nb::object spelling) {
  [[maybe_unused]] static const int spares_the_parent = pthread_atfork(nullptr, nullptr, detach);
  detach();
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  Py_XSETREF(spell, spelling.release().ptr());
  entered.clear();
  ring_bytes = bytes;
  std::thread(beat, ring = static_cast<journal::Ring*>(memory)).detach();
  return reinterpret_cast<uintptr_t>(ring);
}

void on_collection(nb::str phase, nb::dict facts) {
  static int64_t start = 0;
  if (std::string_view(phase.c_str()) == "start") {
    start = raw_clock_ns();
  } else if (start) {
    const std::string text = R"("cat":"python_gc","name":"garbage collection","args":{"generation":)" +
                             std::to_string(nb::cast<int>(facts["generation"])) + '}';
    write({raw_clock_ns(), static_cast<uint64_t>(std::exchange(start, 0)), -1, 0, journal::kWhole}, text);
  }
}

}  // namespace

bool is_on() { return ring; }

void enter(const void* range, nb::handle name, nb::handle args) {
  const uint64_t call = ++last_call;
  write_range(journal::kBegin, call, name, args);
  entered[range].push_back({call, PyThread_get_thread_ident()});
}

// Ends this thread's newest entry; failing that any, since a generator can resume on another thread.
void leave(const void* range) {
  const auto found = entered.find(range);
  if (found == entered.end()) return;
  std::vector<Entry>& entries = found->second;
  const auto is_own = [](const Entry& entry) { return entry.thread == PyThread_get_thread_ident(); };
  const auto own = std::find_if(entries.rbegin(), entries.rend(), is_own);
  const auto entry = (own == entries.rend() ? entries.end() : own.base()) - 1;
  write({raw_clock_ns(), entry->call, -1, 0, journal::kEnd}, "");
  entries.erase(entry);
  if (entries.empty()) entered.erase(found);
}

void mark(nb::handle name, nb::handle args) { write_range(journal::kInstant, 0, name, args); }

void forget(const void* range) { entered.erase(range); }

}  // namespace flight

void bind_flight(nb::module_& module) {
  module.def("attach_flight", &flight::attach);
  module.def("detach_flight", &flight::detach);
  module.def("on_collection_in_flight", &flight::on_collection);
  module.def("write_flight", [](uint16_t phase, int64_t start, int64_t end, int64_t number, nb::bytes text) {
    flight::write({end, static_cast<uint64_t>(start), number, 0, phase}, {text.c_str(), text.size()});
  });
}

}  // namespace kprof
