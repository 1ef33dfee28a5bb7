// Conversions between Python's objects and the native core's, shared by the binding files.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "core/part.h"

namespace nb = nanobind;

namespace kprof {

template <class T>
using Input = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
Span<T> span(const Input<T>& array) {
  return {array.data(), array.shape(0)};
}

template <class T>
nb::object to_numpy(Column<T> column) {
  const size_t size = column.size();
  T* data = column.release();
  nb::capsule owner(data, [](void* block) noexcept { std::free(block); });
  return nb::cast(nb::ndarray<nb::numpy, T, nb::ndim<1>>(data, {size}, owner));
}

inline nb::dict to_numpy(PartData part) {
  nb::dict columns;
  for_each_column(part, [&](const char* name, auto& column) { columns[name] = to_numpy(std::move(column)); });
  return columns;
}

inline nb::str to_str(std::string_view text) { return nb::str(text.data(), text.size()); }

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Runs `work` without the GIL and with the pool to itself.
template <class Work>
auto alone(Pool& pool, Work work) {
  nb::gil_scoped_release release;
  std::lock_guard lock(pool.mutex);
  return work();
}

// Returns any str as UTF-8. A lone surrogate becomes an escape, and `owner` then keeps the bytes alive.
inline std::string_view to_utf8(nb::handle text, nb::object& owner) {
  Py_ssize_t size = 0;
  if (const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) return {bytes, static_cast<size_t>(size)};
  PyErr_Clear();
  owner = nb::steal(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
  if (!owner.is_valid()) throw nb::python_error();
  return {PyBytes_AS_STRING(owner.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(owner.ptr()))};
}

// Calls `visit(type, content)` for an argument's value: a bool, a 64-bit integer, a float, a str, or bytes that hold
// JSON. The content is an int64_t or a string_view.
template <class Visit>
void visit_value(PyObject* value, nb::object& owner, Visit visit) {
  if (PyBool_Check(value)) return visit(Type::kBool, int64_t{value == Py_True});
  if (PyFloat_Check(value)) return visit(Type::kFloat, bit_cast<int64_t>(PyFloat_AsDouble(value)));
  if (PyBytes_Check(value))
    return visit(Type::kJson, std::string_view(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value)));
  if (!PyLong_Check(value)) return visit(Type::kText, to_utf8(value, owner));
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow) return visit(Type::kUint, static_cast<int64_t>(nb::cast<uint64_t>(nb::handle(value))));
  return visit(Type::kInt, number);
}

void bind_pool(nb::module_& module);
void bind_formats(nb::module_& module);
void bind_annotations(nb::module_& module);
void bind_signals(nb::module_& module);
void bind_journals(nb::module_& module);
void bind_lines(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_cupti(nb::module_& module);
void bind_imports(nb::module_& module);
void bind_kineto_log(nb::module_& module);
void bind_simulator(nb::module_& module);

}  // namespace kprof
