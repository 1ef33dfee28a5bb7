// This process's journals, as the rest of the core sees them. The GIL guards these calls.
#pragma once

#include <functional>

#include "journal/writer.h"
#include "python.h"

namespace kprof::journal {

// Takes any str as the name, and the arguments that `pack` takes.
Description describe(nb::handle name, nb::handle args);
void write(Slot slot, Record record, const Description& description);
Store& store_of(Slot slot);

// Returns a function that brings the present backup's file up to date, if there is one. That needs no GIL.
std::function<void()> backup_saver();

// While a CUDA graph is being captured, this is the operator recorder's function that counts its nodes.
inline void (*count_nodes)() = nullptr;

// Call this before a range or a line begins or ends, so that the nodes so far are known to be from before that.
inline void note_boundary() {
  if (count_nodes) count_nodes();
}

// Writes the line that is being followed, if there is one, up to now.
void flush_line();

}  // namespace kprof::journal
