// Follows one thread from line to line of the user's own code. A profiler's frames say only where a function begins.
//
// The GIL guards everything here. No Python code runs in the hook, so it can neither raise nor be compiled.
#include <unordered_map>

#include "journal/journals.h"

namespace kprof {
namespace {

constexpr int64_t kShortestLineNs = 2000;  // no operator fits in less, and plain Python would fill the memory

struct Code {
  nb::object object;  // keeps its address in use
  bool is_users;
  std::string file, function;
};

struct Lines {
  journal::Slot slot;
  nb::object is_library;  // file name -> truth; a builtin
  PyThreadState* thread;
  uint32_t tid;
  std::unordered_map<PyObject*, Code> codes = {};
  const Code* code = nullptr;  // where the thread is now, and since when
  int line = 0;
  int64_t since = 0;
};

Lines* lines = nullptr;

// Returns null for a library's code.
const Code* code_of(PyFrameObject* frame) {
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  auto known = lines->codes.find(code.ptr());
  if (known == lines->codes.end()) {
    nb::object file = code.attr("co_filename"), function = code.attr("co_name"), owners[2];
    Code found{code, lines->is_library(file).is_none(), std::string(to_utf8(file, owners[0])),
               std::string(to_utf8(function, owners[1]))};
    known = lines->codes.emplace(code.ptr(), std::move(found)).first;
  }
  return known->second.is_users ? &known->second : nullptr;
}

void move_to(const Code* code, int line) {
  journal::note_boundary();
  const int64_t now = raw_clock_ns();
  const uint64_t since = std::exchange(lines->since, now);
  if (lines->code && now - static_cast<int64_t>(since) >= kShortestLineNs) {
    const std::string name = lines->code->file + '(' + std::to_string(lines->line) + "): " + lines->code->function;
    const journal::Record record{now, since, lines->tid, 0, journal::Phase::kComplete, journal::Tag::kLine};
    const journal::Description description(name);
    journal::write(lines->slot, record, description);
    if (journal::count_nodes && lines->slot != journal::Slot::kCapture) {
      journal::write(journal::Slot::kCapture, record, description);
    }
    lines->since = raw_clock_ns();  // so that our own time is in no line
  }
  lines->code = code, lines->line = line;
}

// Moves to the innermost of the user's frames, from this one outwards.
void move_to_innermost(nb::object frame) {
  while (frame.is_valid()) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (const Code* code = code_of(raw)) return move_to(code, PyFrame_GetLineNumber(raw));
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  move_to(nullptr, 0);
}

int follow_line(PyObject*, PyFrameObject* frame, int what, PyObject*) {
  if (!lines || lines->thread != PyThreadState_Get()) {
    if (what == PyTrace_CALL) PyEval_SetTrace(nullptr, nullptr);  // another thread ended the recording
    return 0;
  }
  try {
    const Code* code = what == PyTrace_EXCEPTION ? nullptr : code_of(frame);
    if (code && what == PyTrace_RETURN) {
      move_to_innermost(nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame))));
    } else if (code) {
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

void journal::flush_line() {
  if (!lines) return;
  if (!is_following_lines()) lines->code = nullptr;  // nothing says when its last line ended
  move_to(lines->code, lines->line);
}

void bind_lines(nb::module_& module) {
  module.def("start_lines", [](journal::Slot slot, nb::object is_library) {
    PyThreadState* thread = PyThreadState_Get();
    if (lines || (thread->c_tracefunc && thread->c_tracefunc != follow_line)) return false;
    lines = new Lines{slot, std::move(is_library), thread, journal::this_thread_id()};
    move_to_innermost(nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())));
    PyEval_SetTrace(follow_line, nullptr);
    return true;
  });
  module.def("flush_line", journal::flush_line);
  module.def("stop_lines", [] {
    if (PyThreadState_Get()->c_tracefunc == follow_line) PyEval_SetTrace(nullptr, nullptr);
    delete std::exchange(lines, nullptr);
  });
}

}  // namespace kprof
