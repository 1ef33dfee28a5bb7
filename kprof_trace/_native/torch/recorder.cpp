// The callbacks that torch runs around each operator, and a C interface to them. It is no part of the core:
// capture/collectors/torch/native/build.py compiles it against the torch that is installed.
#include <ATen/ops/empty.h>

#include "torch/describe.h"
#include "torch/nodes.h"
#include "torch/watch.h"

namespace kprof {
namespace {

using journal::Description;
using journal::Key;
using journal::Phase;
using journal::Record;
using journal::Slot;
using journal::Tag;

constexpr size_t kSlots = 4;

// One callback of torch's, and the journal that it writes to.
struct Log {
  std::atomic<uint64_t> session{0};  // 0 while nothing records
  uint64_t last_session = 0;
  std::atomic<journal::Store*> store{nullptr};
  at::CallbackHandle callback = 0;
} logs[kSlots];

Log& log_of(Slot slot) { return logs[static_cast<size_t>(slot)]; }

// Each thread says who it is at its first operator in a session, because CUPTI knows it by its pthread id alone.
struct NewThread {
  uint64_t session, pthread;
  uint32_t id;
  int64_t time;
  NewThread* earlier;
};
std::atomic<NewThread*> new_threads = nullptr;

[[gnu::noinline]] void announce_thread(uint64_t session) {
  const auto pthread = reinterpret_cast<uintptr_t>(reinterpret_cast<void*>(pthread_self()));
  auto* thread = new NewThread{session, pthread, journal::this_thread_id(), raw_clock_ns(), new_threads};
  while (!new_threads.compare_exchange_weak(thread->earlier, thread)) {
  }
}

struct ThisThread {
  journal::Writer writers[kSlots];
  bool is_busy = false;
  uint64_t announced_in = 0;  // a session
} ending_thread{{}, true};    // the destructor of another thread-local object may still run an operator

// Each use of a thread-local variable in a library is a call, and one with a constructor is several.
thread_local ThisThread* known_thread = nullptr;

[[gnu::noinline]] ThisThread* meet_thread() {
  static thread_local struct Owner {
    ThisThread own;
    ~Owner() { known_thread = &ending_thread; }
  } owner;
  return known_thread = &owner.own;
}

// `work(write)` describes a call, and returns what `write(record, key, describe)` does.
template <Slot kSlot, class Work>
void while_recording(const at::RecordFunction& call, Work work) {
  Log& log = log_of(kSlot);
  const uint64_t session = log.session.load(std::memory_order_acquire);
  ThisThread& thread = *(known_thread ? known_thread : meet_thread());
  if (!session || thread.is_busy) return;  // a tensor subclass may answer for its sizes with operators
  thread.is_busy = true;
  journal::Store& store = *log.store.load(std::memory_order_relaxed);
  bool is_kept = false;
  try {  // torch prints a backtrace for each exception that a callback lets out
    if (kSlot == Slot::kHeap && std::exchange(thread.announced_in, session) != session) announce_thread(session);
    is_kept = work([&](Record record, Key key, auto describe) {
      record.call = reinterpret_cast<uintptr_t>(&call);
      journal::Writer& writer = thread.writers[static_cast<size_t>(kSlot)];
      return writer.write(store, static_cast<uint16_t>(call.threadId()), record, key, describe);
    });
  } catch (...) {
  }
  if (!is_kept) store.count_loss();
  thread.is_busy = false;
}

template <Slot kSlot, bool kShapes, bool kIds>
std::unique_ptr<at::ObserverContext> begin_event(const at::RecordFunction& call) {
  while_recording<kSlot>(call, [&](auto write) {
    const Inputs inputs = kShapes ? call.inputs() : Inputs();
    const int64_t sequence = call.seqNr();
    Description rare;  // the arguments that few calls have
    if (kShapes || call.isNcclMeta()) add_keywords(rare, call);
    if (kIds) rare.add("Record function id", Type::kInt, static_cast<int64_t>(call.handle()));
    Key key(call.name());
    key.add(sequence < 0 ? 0 : call.forwardThreadId() + 1);
    if (!rare.bytes.empty()) key.add(rare.bytes);
    for (const c10::IValue& value : inputs) add_key(key, value);
    const Tag tag = call.scope() == at::RecordScope::USER_SCOPE ? Tag::kTorchRange : Tag::kOperator;
    return write({0, 0, sequence, 0, Phase::kBegin, tag}, key, [&] {
      Description description(call.name());
      description.bytes += rare.bytes;
      if (!inputs.empty()) add_inputs(description, inputs);
      if (sequence >= 0) description.add("Fwd thread id", Type::kInt, static_cast<int64_t>(call.forwardThreadId()));
      return description;
    });
  });
  return nullptr;
}

template <Slot kSlot>
void end_event(const at::RecordFunction& call, at::ObserverContext*) {
  const int64_t time = raw_clock_ns();
  while_recording<kSlot>(call, [&](auto write) {
    return write({time, 0, -1, 0, Phase::kEnd, Tag::kNone}, Key(), [] { return Description(); });
  });
}

template <Slot kSlot>
at::RecordFunctionCallback event_callback(bool shapes, bool ids) {
  const at::RecordFunctionCallback::StartCallback begins[2][2] = {
      {begin_event<kSlot, false, false>, begin_event<kSlot, false, true>},
      {begin_event<kSlot, true, false>, begin_event<kSlot, true, true>}};
  return at::RecordFunctionCallback(begins[shapes][ids], end_event<kSlot>).needsInputs(shapes).needsIds(ids);
}

template <bool kShapes>
at::RecordFunctionCallback capture_callback() {
  at::RecordFunctionCallback callback(
      [](const at::RecordFunction& call) {
        nodes::count();
        return begin_event<Slot::kCapture, kShapes, false>(call);
      },
      [](const at::RecordFunction& call, at::ObserverContext* context) {
        nodes::count();
        end_event<Slot::kCapture>(call, context);
      });
  return callback.needsInputs(kShapes);
}

// `key` is "inputs" or "outputs".
template <class Values>
void write_values(const at::RecordFunction& call, const char* name, const char* overload, const char* key,
                  const Values& values) {
  while_recording<Slot::kValues>(call, [&](auto write) {
    std::string list;
    add_list(list, values, [&](const c10::IValue& value) { add_logged(list, value); });
    Description description(name);
    description.add("overload", Type::kText, overload);
    description.add(key, Type::kJson, list);
    const Record record{raw_clock_ns(), 0, static_cast<int64_t>(call.handle()), 0, Phase::kInstant, Tag::kValues};
    return write(record, Key(description.bytes), [&] { return description; });
  });
}

at::RecordFunctionCallback values_callback() {
  at::RecordFunctionCallback callback(
      [](const at::RecordFunction& call) {
        write_values(call, call.name(), call.overload_name(), "inputs", call.inputs());
        return std::unique_ptr<at::ObserverContext>();
      },
      [](const at::RecordFunction& call, at::ObserverContext*) {
        write_values(call, "", "", "outputs", call.outputs());
      });
  return callback.needsInputs(true).needsOutputs(true).needsIds(true).scopes({at::RecordScope::FUNCTION});
}

c10::IValue tensor_at(int64_t address) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim_copy(reinterpret_cast<c10::TensorImpl*>(address)));
}

// `type` is 't' for a tensor's address, 'i' for an integer, 'b' for a bool, 'f' for a double's bits, or 's' for the
// address of a C string. Any other is an unknown value.
c10::IValue value_of(char type, int64_t number) {
  switch (type) {
    case 't': return tensor_at(number);
    case 'i': return number;
    case 'b': return number != 0;
    case 'f': return std::bit_cast<double>(number);
    case 's': return std::string(reinterpret_cast<const char*>(number));
    default: return {};
  }
}

}  // namespace
}  // namespace kprof

// Python calls these with the GIL held, so never two at once.
#pragma GCC visibility push(default)
extern "C" {
using namespace kprof;

int kprof_layout_version() { return journal::kVersion; }

void kprof_stop(Slot slot) {
  Log& log = log_of(slot);
  log.session = 0;
  if (log.callback) at::removeCallback(std::exchange(log.callback, 0));
}

void kprof_start(Slot slot, journal::Store* store, int shapes, int ids) {
  Log& log = log_of(slot);
  kprof_stop(slot);
  log.store = store;
  log.session = ++log.last_session;
  log.callback = at::addGlobalCallback(slot == Slot::kValues ? values_callback()
                                       : slot == Slot::kRing ? event_callback<Slot::kRing>(shapes, ids)
                                                             : event_callback<Slot::kHeap>(shapes, ids));
}

// Records the operators of this thread, and of the backward passes that it starts, while a stream is captured.
void kprof_begin_capture(journal::Store* store, int shapes, void* stream, nodes::GetCaptureInfo* get_capture_info,
                         nodes::GetNodes* get_nodes) {
  const std::lock_guard hold(nodes::counter.lock);
  nodes::counter.stream = stream, nodes::counter.thread = pthread_self();
  nodes::counter.get_capture_info = get_capture_info, nodes::counter.get_nodes = get_nodes;
  Log& log = log_of(Slot::kCapture);
  log.store = store;
  log.session = ++log.last_session;
  log.callback = at::addThreadLocalCallback(shapes ? capture_callback<true>() : capture_callback<false>());
}

void kprof_count_nodes() { nodes::count_on_own_thread(); }

// Gives `read` each time at which the graph was found to have grown.
void kprof_end_capture(void (*read)(int64_t time, uint32_t thread, size_t nodes)) {
  kprof_stop(Slot::kCapture);
  std::unique_lock hold(nodes::counter.lock);
  nodes::counter.get_capture_info = nullptr;
  const std::vector<nodes::Count> counts = std::exchange(nodes::counter.counts, {});
  hold.unlock();
  for (const nodes::Count& count : counts) read(count.time, count.thread, count.nodes);
}

// Gives `read` each thread that has run its first operator of the latest session since the last call.
void kprof_new_threads(void (*read)(uint64_t pthread, uint32_t id, int64_t time)) {
  for (NewThread* thread = new_threads.exchange(nullptr); thread; delete std::exchange(thread, thread->earlier)) {
    if (thread->session == log_of(Slot::kHeap).last_session) read(thread->pthread, thread->id, thread->time);
  }
}

// Takes a function, which the caller keeps alive, or null to stop. Start this after the logs, so that it can read them.
void kprof_watch(_object* listener) {
  static at::CallbackHandle callback = 0;
  if (callback) at::removeCallback(std::exchange(callback, 0));
  watch::listener = listener;
  if (!listener) return;
  at::RecordFunctionCallback both(watch::begin, watch::end);
  both.needsInputs(true).needsOutputs(true).needsIds(true).scopes({at::RecordScope::FUNCTION});
  callback = at::addGlobalCallback(both);
}

// Tells the log of values about a tensor that no operator made, and whose address may thus have been another's.
void kprof_made(const char* name, int64_t tensor) {
  const c10::IValue value = tensor_at(tensor);
  write_values(at::RecordFunction(), name, "", "inputs", c10::ArrayRef(value));
}

// Opens a scope for Python. Each input has a type and a number, as `value_of` takes them, and a key or else null.
void* kprof_enter(const char* name, int is_range, const char* types, const int64_t* numbers, const char* const* keys) {
  try {
    auto call =
        std::make_unique<at::RecordFunction>(is_range ? at::RecordScope::USER_SCOPE : at::RecordScope::FUNCTION);
    std::vector<c10::IValue> inputs;
    std::unordered_map<std::string, c10::IValue> keywords;
    for (size_t at = 0; types[at]; ++at) {
      (keys[at] ? keywords[keys[at]] : inputs.emplace_back()) = value_of(types[at], numbers[at]);
    }
    call->before(std::string_view(name), &inputs, &keywords);
    return call.release();
  } catch (...) {
    return nullptr;
  }
}

void kprof_exit(void* call) { delete static_cast<at::RecordFunction*>(call); }

// Returns 0 if a known call comes out right. This build depends on torch's inlined layouts, so it might also crash.
int kprof_check() {
  static struct OneChunk final : journal::Store {
    alignas(journal::Chunk) char memory[journal::Chunk::kBytes];
    bool has_lost;

    journal::Chunk* chunk() { return reinterpret_cast<journal::Chunk*>(memory); }
    journal::Chunk* renew(journal::Lease&, uint32_t) override { return chunk(); }
    void release(journal::Lease&) override {}
    void count_loss() override { has_lost = true; }
  } store;
  const at::Tensor tensor = at::empty({3, 5});
  kprof_start(Slot::kHeap, &store, true, false);
  const at::Tensor turned = tensor.t();
  kprof_stop(Slot::kHeap);
  const std::string_view memory(store.memory, sizeof store.memory);
  const auto found = memory.substr(store.chunk()->records()[0].description * journal::Chunk::kUnit);
  return store.has_lost || found.find("aten::t") == found.npos || found.find("[[3,5]]") == found.npos;
}
}
#pragma GCC visibility pop
