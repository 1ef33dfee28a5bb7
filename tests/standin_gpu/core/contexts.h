// The driver's start, each device's primary context, and the context that is current on each thread.
#pragma once

#include <cuda.h>

#include <deque>
#include <vector>

#include "core/base.h"

namespace standin {

struct Stream;

struct Context {
  int device = 0;
  Stream* default_stream = nullptr;  // null until the context is made
  std::vector<Stream*> streams;
  Time free_at = 0;                        // when all its queued work ends
  Time last_start = 0;                     // when the last of that work starts
  std::deque<std::pair<Time, Time>> busy;  // the last second's work, and all that is queued
  size_t allocated_bytes = 0;

  // Once made, a context lasts as long as the process, as it does when the runtime holds it.
  bool is_active() const { return default_stream != nullptr; }
};

inline CUcontext handle_of(Context* context) { return reinterpret_cast<CUcontext>(context); }

// Reads CUDA_VISIBLE_DEVICES the first time, and never again. It fails in a child that was forked after the start.
void start_driver();
bool driver_has_started();  // needs no lock
bool was_forked();

int device_count();
int physical_index(int device);

Context& context_of(int device);  // whether or not it is active
Context& activate(int device);
Context* take_new_context();  // returns the one that this thread has made since it last asked, if any

// These work on this thread's stack of contexts.
Context* current_context_if_any();
Context& current_context();
int current_device();  // as the runtime sees it, so 0 for a thread with no context
void push_context(Context& context);
Context& pop_context();
void make_current(Context* context);  // replaces the top of the stack, or with null only pops it

}  // namespace standin
