// Writes ranges, marks, counter samples and garbage collections to the journals, from any thread. The GIL guards this.
//
// `Range` is written against CPython's own API, because entering and leaving one is the cost that
// users pay on every step, recording or not.
#include <cmath>
#include <tuple>

#include "journal/journals.h"

namespace kprof {
namespace {

using journal::Phase;
using journal::Slot;
using journal::Tag;

struct Hooks {
  PyObject* decorate = nullptr;     // (name, args, function) -> wrapper
  PyObject* simplify = nullptr;     // args -> args that `describe` takes
  PyObject* name_thread = nullptr;  // called on each thread before its first annotation
} hooks;

// Both listen while a flight recorder's job makes a full recording on request.
std::vector<Slot> listeners;
uint64_t generation = 0;  // how many times a journal has begun to listen
thread_local uint64_t named_in_generation = 0;

uint64_t last_call = uint64_t{1} << 63;  // far from the addresses by which operators are known

struct Entry {
  uint64_t call;
  unsigned long thread;
};

struct Range {
  PyObject_HEAD
  PyObject* name;
  PyObject* args;
  Entry newest;                // its call is 0 if the range is not open
  std::vector<Entry> earlier;  // one object may be entered again, or by several threads
};

PyTypeObject* range_type = nullptr;

bool is_simple(PyObject* value) {
  if (PyUnicode_CheckExact(value) || PyBool_Check(value)) return true;
  if (PyFloat_CheckExact(value)) return std::isfinite(PyFloat_AS_DOUBLE(value));
  int overflow = 1;
  if (PyLong_CheckExact(value)) PyLong_AsLongLongAndOverflow(value, &overflow);
  return !overflow;
}

// This may run Python code, and so let another thread end the recording.
journal::Description describe_annotation(nb::handle name, nb::handle args) {
  if (std::exchange(named_in_generation, generation) != generation) nb::handle(hooks.name_thread)();
  const nb::object text = PyUnicode_Check(name.ptr()) ? nb::borrow(name) : nb::str(name);
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(args.ptr(), &at, &key, &value);) {
    if (!is_simple(value)) return journal::describe(text, nb::handle(hooks.simplify)(args));
  }
  return journal::describe(text, args);
}

void tell_listeners(journal::Record record, const journal::Description& description) {
  for (const Slot slot : listeners) journal::write(slot, record, description);
}

void enter(Range& range) {
  journal::note_boundary();
  const journal::Description description = describe_annotation(range.name, range.args);
  if (range.newest.call) range.earlier.push_back(range.newest);
  range.newest = {++last_call, PyThread_get_thread_ident()};
  tell_listeners({0, last_call, -1, 0, Phase::kBegin, Tag::kAnnotation}, description);
}

// Ends this thread's newest entry; failing that any, since a generator can resume on another thread.
void leave(Range& range) {
  journal::note_boundary();
  const int64_t time = raw_clock_ns();
  uint64_t call = std::exchange(range.newest.call, 0);
  if (std::vector<Entry>& open = range.earlier; !open.empty()) {
    open.push_back({call, range.newest.thread});
    const auto is_own = [thread = PyThread_get_thread_ident()](const Entry& entry) { return entry.thread == thread; };
    const auto own = std::find_if(open.rbegin(), open.rend(), is_own);
    const auto entry = (own == open.rend() ? open.end() : own.base()) - 1;
    call = entry->call;
    open.erase(entry);
    range.newest = open.back(), open.pop_back();
  }
  tell_listeners({time, call, -1, 0, Phase::kEnd, Tag::kNone}, {});
}

template <class Work>
PyObject* guarded(PyObject* result, Work work) {
  try {
    work();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception&) {
    // Memory is short. The job matters more than one range.
  }
  return Py_NewRef(result);
}

PyObject* range_enter(PyObject* self, PyObject*) {
  if (listeners.empty()) return Py_NewRef(self);
  return guarded(self, [&] { enter(*reinterpret_cast<Range*>(self)); });
}

// An exception is known by its address and by where it was raised, since holding it would keep its frames alive.
using ErrorId = std::tuple<PyObject*, PyFrameObject*, int>;
struct Unwinding {
  ErrorId error;
  int64_t since;  // just before it left its first range
};
thread_local Unwinding unwinding{};

ErrorId id_of(PyObject* error) {
  const nb::object traceback = nb::steal(PyException_GetTraceback(error));
  auto* entry = reinterpret_cast<PyTracebackObject*>(traceback.ptr());
  while (entry && entry->tb_next) entry = entry->tb_next;
  return {error, entry ? entry->tb_frame : nullptr, entry ? entry->tb_lasti : 0};
}

PyObject* range_exit(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Range& range = *reinterpret_cast<Range*>(self);
  if (!range.newest.call) Py_RETURN_NONE;
  if (count > 1 && PyExceptionInstance_Check(args[1])) {
    if (const ErrorId error = id_of(args[1]); error != unwinding.error) unwinding = {error, raw_clock_ns()};
  }
  return guarded(Py_None, [&] { leave(range); });
}

PyObject* range_call(PyObject* self, PyObject* args, PyObject*) {
  PyObject* function;
  if (!PyArg_ParseTuple(args, "O:annotate", &function)) return nullptr;
  const Range& range = *reinterpret_cast<Range*>(self);
  return PyObject_CallFunctionObjArgs(hooks.decorate, range.name, range.args, function, nullptr);
}

void range_dealloc(PyObject* self) {
  Range& range = *reinterpret_cast<Range*>(self);
  range.earlier.~vector();
  Py_DECREF(range.name);
  Py_DECREF(range.args);
  PyObject_Free(self);
  Py_DECREF(range_type);
}

PyObject* make_range(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2 || !PyDict_Check(args[1])) return PyErr_Format(PyExc_TypeError, "make_range takes a name and a dict");
  Range* range = PyObject_New(Range, range_type);
  if (!range) return nullptr;
  range->name = Py_NewRef(args[0]);
  range->args = Py_NewRef(args[1]);
  range->newest = {};
  new (&range->earlier) std::vector<Entry>();
  return reinterpret_cast<PyObject*>(range);
}

// A callback in Python would run the job's signal handlers, and the garbage collector swallows what those raise.
nb::object make_gc_callback(Slot slot, nb::set our_threads) {
  return nb::cpp_function([slot, our_threads, start = std::make_shared<int64_t>(0)](nb::str phase, nb::dict info) {
    const int64_t now = raw_clock_ns();
    if (std::string_view(phase.c_str()) == "start") {
      *start = our_threads.contains(PyThread_get_thread_ident()) ? 0 : now;
    } else if (const uint64_t began = std::exchange(*start, 0)) {
      journal::Description description("garbage collection");
      for (const char* key : {"generation", "collected"})
        description.add(key, Type::kInt, nb::cast<int64_t>(info[key]));
      journal::write(slot, {now, began, -1, 0, Phase::kComplete, Tag::kGc}, description);
    }
  });
}

template <class Function>
PyCFunction as_method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

}  // namespace

void bind_annotations(nb::module_& module) {
  static PyMethodDef methods[] = {{"__enter__", range_enter, METH_NOARGS, nullptr},
                                  {"__exit__", as_method(range_exit), METH_FASTCALL, nullptr},
                                  {}};
  static PyType_Slot slots[] = {{Py_tp_methods, methods},
                                {Py_tp_call, reinterpret_cast<void*>(range_call)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(range_dealloc)},
                                {}};
  static PyType_Spec spec = {"_kprof_native.Range", sizeof(Range), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyMethodDef functions[] = {{"make_range", as_method(make_range), METH_FASTCALL, nullptr}, {}};
  range_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!range_type || PyModule_AddFunctions(module.ptr(), functions)) throw nb::python_error();
  module.attr("Range") = nb::handle(reinterpret_cast<PyObject*>(range_type));

  module.def("raw_clock_ns", &raw_clock_ns);
  module.def("set_decorator", [](nb::object decorate) { Py_XSETREF(hooks.decorate, decorate.release().ptr()); });
  module.def("start_annotations", [](Slot slot, nb::object simplify, nb::object name_thread) {
    Py_XSETREF(hooks.simplify, simplify.release().ptr());
    Py_XSETREF(hooks.name_thread, name_thread.release().ptr());
    listeners.push_back(slot), ++generation;
  });
  module.def("stop_annotations", [](Slot slot) {
    listeners.erase(std::remove(listeners.begin(), listeners.end(), slot), listeners.end());
  });
  module.def("add_mark", [](nb::handle name, nb::dict args) {
    const int64_t time = raw_clock_ns();
    if (listeners.empty()) return;
    tell_listeners({time, 0, -1, 0, Phase::kInstant, Tag::kAnnotation}, describe_annotation(name, args));
  });
  module.def("add_sample", [](nb::str name, double value) {
    const journal::Description description = journal::describe(name, nb::dict());
    tell_listeners({raw_clock_ns(), 0, bit_cast<int64_t>(value), 0, Phase::kInstant, Tag::kCounter}, description);
  });
  module.def("unwinding_since", [](nb::handle error) {
    require(PyExceptionInstance_Check(error.ptr()), "that is no exception");
    return id_of(error.ptr()) == unwinding.error ? unwinding.since : 0;
  });
  module.def("make_gc_callback", &make_gc_callback);
}

}  // namespace kprof
