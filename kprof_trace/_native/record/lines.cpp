// Follows one thread from line to line of the user's own code. A profiler's frames say only where a function begins.
//
// The GIL guards everything here. No Python code runs in the hook, so it can neither raise nor be compiled.
#include <unordered_map>
#include <vector>

#include "python.h"
#include "record/clock.h"

namespace kprof {
namespace {

constexpr int64_t kShortestLineNs = 2000;  // no operator fits in less, and plain Python would fill the memory

struct Lines {
  nb::object is_library;                          // file name -> truth; a builtin
  nb::list codes;                                 // keeps each address below in use
  std::unordered_map<PyObject*, int32_t> number;  // a code's index in `codes`, or -1 if it is a library's
  Column<int64_t> start, end;
  Column<int32_t> code, line;
  PyThreadState* thread = nullptr;
  int64_t since = 0;
  int32_t current_code = -1, current_line = 0;
};

Lines* lines = nullptr;

int32_t number_of(PyFrameObject* frame) {
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  if (const auto known = lines->number.find(code.ptr()); known != lines->number.end()) return known->second;
  const bool is_users = lines->is_library(code.attr("co_filename")).is_none();
  const int32_t number = is_users ? static_cast<int32_t>(lines->codes.size()) : -1;
  lines->codes.append(code);
  return lines->number[code.ptr()] = number;
}

void move_to(int32_t code, int32_t line) {
  const int64_t now = raw_clock_ns();
  if (lines->current_code >= 0 && now - lines->since >= kShortestLineNs) {
    lines->start.push_back(lines->since);
    lines->end.push_back(now);
    lines->code.push_back(lines->current_code);
    lines->line.push_back(lines->current_line);
  }
  lines->since = now;
  lines->current_code = code;
  lines->current_line = line;
}

// Moves to the innermost of the user's frames, from this one outwards.
void move_to_innermost(nb::object frame) {
  while (frame.is_valid()) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (const int32_t code = number_of(raw); code >= 0) return move_to(code, PyFrame_GetLineNumber(raw));
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  move_to(-1, 0);
}

int follow_line(PyObject*, PyFrameObject* frame, int what, PyObject*) {
  if (!lines || lines->thread != PyThreadState_Get()) {
    if (what == PyTrace_CALL) PyEval_SetTrace(nullptr, nullptr);  // another thread ended the recording
    return 0;
  }
  try {
    const int32_t code = what == PyTrace_EXCEPTION ? -1 : number_of(frame);
    if (code >= 0 && what == PyTrace_RETURN) {
      move_to_innermost(nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame))));
    } else if (code >= 0) {
      move_to(code, PyFrame_GetLineNumber(frame));
    }
  } catch (const std::exception&) {
    // Memory is short. The job matters more than one line.
  }
  return 0;
}

bool is_following_lines() {
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread;
       thread = PyThreadState_Next(thread)) {
    if (thread == lines->thread) return thread->c_tracefunc == follow_line;
  }
  return false;
}

}  // namespace

void bind_lines(nb::module_& module) {
  // Returns false if a debugger or a coverage tool has the hook.
  module.def("start_lines", [](nb::object is_library) {
    PyThreadState* thread = PyThreadState_Get();
    if (lines || (thread->c_tracefunc && thread->c_tracefunc != follow_line)) return false;
    lines = new Lines();
    lines->is_library = std::move(is_library);
    lines->thread = thread;
    move_to_innermost(nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())));
    PyEval_SetTrace(follow_line, nullptr);
    return true;
  });
  // Returns the codes, and the columns start, end, code and line.
  module.def("drain_lines", [] {
    require(lines, "no lines are followed");
    if (!is_following_lines()) lines->current_code = -1;  // nothing says when its last line ended
    move_to(lines->current_code, lines->current_line);
    return nb::make_tuple(lines->codes, to_numpy(std::exchange(lines->start, {})),
                          to_numpy(std::exchange(lines->end, {})), to_numpy(std::exchange(lines->code, {})),
                          to_numpy(std::exchange(lines->line, {})));
  });
  module.def("stop_lines", [] {
    if (PyThreadState_Get()->c_tracefunc == follow_line) PyEval_SetTrace(nullptr, nullptr);
    delete std::exchange(lines, nullptr);
  });
}

}  // namespace kprof
