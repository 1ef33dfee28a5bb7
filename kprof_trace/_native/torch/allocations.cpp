// A C interface to the hooks that see allocations. Like the operator recorder, it is compiled against the torch that is
// installed. It is a library of its own, so that only those who record memory build it.
#include <c10/core/TensorImpl.h>

#include "torch/allocations/host.h"
#ifdef KPROF_CUDA
#include "torch/allocations/cuda.h"
#endif

namespace kprof::allocations {
namespace {

auto& held = *new std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, uint8_t>>;

bool has_memory(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks().get() && !storage.sym_nbytes().is_symbolic();
}

void write_held(c10::StorageImpl& storage, uint8_t use) {
  const auto stream =
      static_cast<uint16_t>(use << 8 | (storage.device().is_cpu() ? kHost : storage.device().index() + 1));
  const auto address = reinterpret_cast<uintptr_t>(storage._mutable_data_ptr_no_checks().get());
  write({raw_clock_ns(), address, static_cast<int64_t>(storage.nbytes()), stream, Phase::kInstant, Tag::kHeld});
}

}  // namespace
}  // namespace kprof::allocations

// Python calls these with the GIL held, so never two at once.
#pragma GCC visibility push(default)
extern "C" {
using namespace kprof;
using namespace kprof::allocations;

int kprof_layout_version() { return journal::kVersion; }

// Returns whether the CPU's allocations can be seen.
int kprof_start(journal::Store* into, LineReader reader) {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] {
    store = nullptr;
    Host::get().forget_after_fork();
  });
  read_line = reader;
  Host::get().stop();  // a thread may have added to it just after the last stop
#ifdef KPROF_CUDA
  for (cuda::Device& device : cuda::devices) device.forget();
#endif
  store = into;
  return Host::get().start();
}

void kprof_stop() {
  store = nullptr;
  held.clear();
  Host::get().stop();
}

// Returns whether CUDA's can be seen. It must have started.
int kprof_watch_cuda() {
#ifdef KPROF_CUDA
  return cuda::attach();
#else
  return false;
#endif
}

// Writes which memory these tensors hold. Each has a `Use` of model/memory.py, or 0 if it is only to be counted. With
// `are_all`, they replace the ones that `kprof_settle` writes again. Returns the CPU's total.
int64_t kprof_note_tensors(const c10::TensorImpl* const* tensors, const uint8_t* uses, size_t count, int are_earlier,
                           int are_all) {
  const bool sees_host = c10::GetCPUAllocator() == &Host::get();
  if (are_all) held.clear();
  for (size_t at = 0; at < count; ++at) {
    c10::StorageImpl* const storage = tensors[at]->unsafe_storage().unsafeGetStorageImpl();
    if (!storage || !has_memory(*storage)) continue;
    if (storage->device().is_cpu() && sees_host) Host::get().adopt(*storage, uses[at], are_earlier);
    if (!uses[at] || !(storage->device().is_cpu() || storage->device().is_cuda())) continue;
    write_held(*storage, uses[at]);
    if (are_all) held.emplace_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage), uses[at]);
  }
  return Host::get().total();
}

// Writes what has been put off, and the tensors that are still there, since a flight recorder forgets.
void kprof_settle() {
  for (const auto& [known, use] : held) {
    if (const auto storage = known.lock(); storage && has_memory(*storage)) write_held(*storage, use);
  }
  Host::get().drop_expired();
#ifdef KPROF_CUDA
  if (store) cuda::settle();
#endif
}

// Returns 0 if the allocator's virtual functions are where this build takes them to be. It might also crash.
int kprof_check() {
#ifdef KPROF_CUDA
  if (cuda::caching::name().empty()) return 1;
#endif
  return !Host::get().start() || !c10::GetCPUAllocator()->allocate(8);
}
}
#pragma GCC visibility pop
