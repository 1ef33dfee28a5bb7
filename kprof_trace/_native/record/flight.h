// Echoes annotations to the flight recorder's ring, while there is one.
#pragma once

#include "python.h"

namespace kprof::flight {

bool is_on();
void enter(const void* range, nb::handle name, nb::handle args);
void leave(const void* range);
void mark(nb::handle name, nb::handle args);
void forget(const void* range);

}  // namespace kprof::flight
