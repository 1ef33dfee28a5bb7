// Threads come and go and write, while sessions change, a reader drains, a ring wraps and the process forks.
// Exits with 0 if every record that was written to the last session was read, whole.
#include <sys/wait.h>

#include <cstdio>
#include <thread>
#include <vector>

#include "record/stores.h"

using namespace kprof::journal;

namespace {

Heap heap;
std::atomic<uint64_t> written{0};
uint64_t read_back = 0, damaged = 0;

void work(Ring* ring) {
  Writer to_heap, to_ring;
  for (uint64_t call = 0; call < 20'000; ++call) {
    Key key;
    key.add(call % 700);
    const auto spell = [&] { return std::string(call % 700, 'x'); };
    written += to_heap.write(heap, heap.session, 1, {0, call, -1, 0, kBegin}, key, spell);
    to_ring.write(*ring, 1, 1, {0, call, -1, 0, kBegin}, key, spell);
  }
}

void drain() {
  heap.drain([](Chunk* chunk, uint32_t first, uint32_t stop) {
    for (const Record* record = chunk->records() + first; record < chunk->records() + stop; ++record, ++read_back) {
      const char* text = reinterpret_cast<char*>(chunk) + record->text * Chunk::kTextUnit;
      damaged += record->check != check_of(*record, chunk->serial) || std::strlen(text) != record->call % 700;
    }
  });
}

}  // namespace

int main() {
  constexpr uint64_t kChunks = 8, kTurns = 6;
  void* memory = mmap(nullptr, (kChunks + 1) * Chunk::kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  auto* ring = static_cast<Ring*>(memory);
  ring->capacity = kChunks;
  for (uint64_t turn = 1; turn <= kTurns; ++turn) {
    ++heap.session;
    written = read_back = 0;
    std::vector<std::thread> threads;
    for (int count = 0; count < 4; ++count) threads.emplace_back(work, ring);
    if (!fork()) _exit(0);
    for (int count = 0; count < 50; ++count) {
      heap.session += turn < kTurns && count % 10 == 0;
      drain();
    }
    for (std::thread& thread : threads) thread.join();
    drain();
    wait(nullptr);
  }
  std::printf("%lu written, %lu read, %lu damaged\n", written.load(), read_back, damaged);
  return written != read_back || damaged || !ring->forgotten_until;
}
