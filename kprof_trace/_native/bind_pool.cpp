#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "json/json_formatter.h"
#include "python.h"

namespace kprof {
namespace {

uint32_t intern(Pool& pool, nb::handle text) {
  nb::object owner;
  return pool.texts.intern(to_utf8(text, owner));
}

uint32_t pack(Pool& pool, nb::handle arguments) {
  Arguments packed;
  nb::object owner;
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(arguments.ptr(), &at, &key, &value);) {
    const uint32_t name = intern(pool, key);
    visit_value(value, owner, [&](Type type, auto content) {
      if constexpr (std::is_integral_v<decltype(content)>) {
        packed.push_back({name, type, content});
      } else {
        packed.push_back({name, type, pool.texts.intern(content)});
      }
    });
  }
  return pool.pack(packed);
}

nb::object to_python(const Pool& pool, const Argument& argument) {
  switch (argument.type) {
    case Type::kBool: return nb::bool_(argument.value != 0);
    case Type::kUint: return nb::int_(static_cast<uint64_t>(argument.value));
    case Type::kFloat: return nb::float_(bit_cast<double>(argument.value));
    case Type::kText: return to_str(pool.texts.at(argument.value));
    case Type::kJson: return nb::bytes(pool.texts.at(argument.value).data(), pool.texts.at(argument.value).size());
    default: return nb::int_(argument.value);
  }
}

// Makes a new list for each handle, from the old one as changed by `edit(row, arguments)`.
template <class Edit>
nb::object rewrite(Pool& pool, Span<uint32_t> handles, Edit edit) {
  return to_numpy(alone(pool, [&] {
    Column<uint32_t> rewritten(handles.size);
    Arguments arguments;
    for (size_t row = 0; row < handles.size; ++row) {
      arguments.clear();
      pool.unpack(handles[row], arguments);
      rewritten[row] = edit(row, arguments) ? pool.pack(arguments) : handles[row];
    }
    return rewritten;
  }));
}

using NewColumn = std::tuple<uint32_t, Input<uint8_t>, Input<int64_t>>;

nb::object set_columns(Pool& pool, Input<uint32_t> handles, const std::vector<NewColumn>& columns) {
  for (const auto& [key, types, values] : columns) {
    require(key < pool.texts.size() && types.size() == handles.size() && values.size() == handles.size(),
            "columns do not match");
  }
  // In a recording, calls that look alike share a list and are mostly given the same values, so they share the result.
  const auto repeats = [&](size_t row, size_t earlier) {
    return handles(row) == handles(earlier) &&
           std::all_of(columns.begin(), columns.end(), [&](const NewColumn& column) {
             const auto& [key, types, values] = column;
             return types(row) == types(earlier) && values(row) == values(earlier);
           });
  };
  return to_numpy(alone(pool, [&] {
    Column<uint32_t> rewritten(handles.size());
    std::vector<uint32_t> last_row(std::min<size_t>(handles.size(), 4096), 0);  // by a hash of its handle
    Arguments arguments;
    for (uint32_t row = 0; row < handles.size(); ++row) {
      const uint32_t earlier =
          std::exchange(last_row[uint64_t{handles(row) * 0x9E3779B1u} * last_row.size() >> 32], row);
      if (row && repeats(row, earlier)) {
        rewritten[row] = rewritten[earlier];
        continue;
      }
      arguments.clear();
      pool.unpack(handles(row), arguments);
      bool changed = false;
      for (const auto& [key, types, values] : columns) {
        if (!types(row)) continue;
        set_argument(arguments, {key, static_cast<Type>(types(row)), values(row)});
        changed = true;
      }
      rewritten[row] = changed ? pool.pack(arguments) : handles(row);
    }
    return rewritten;
  }));
}

nb::object join(Pool& pool, Input<uint32_t> handles, Input<uint32_t> others) {
  require(handles.size() == others.size(), "columns do not match");
  Arguments added;
  return rewrite(pool, span(handles), [&](size_t row, Arguments& arguments) {
    added.clear();
    pool.unpack(others(row), added);
    for (const Argument& argument : added) set_argument(arguments, argument);
    return !added.empty();
  });
}

nb::tuple column(Pool& pool, Input<uint32_t> handles, std::string_view key) {
  Column<uint8_t> types(handles.size());
  Column<int64_t> values(handles.size());
  alone(pool, [&] { pool.column(span(handles), pool.texts.find(key), types.data(), values.data()); });
  return nb::make_tuple(to_numpy(std::move(types)), to_numpy(std::move(values)));
}

nb::tuple entries(Pool& pool, Input<uint32_t> handles) {
  Column<int32_t> rows;
  Column<uint32_t> keys;
  Column<uint8_t> types;
  Column<int64_t> values;
  rewrite(pool, span(handles), [&](size_t row, const Arguments& arguments) {
    for (const Argument& argument : arguments) {
      rows.push_back(static_cast<int32_t>(row));
      keys.push_back(argument.key);
      types.push_back(static_cast<uint8_t>(argument.type));
      values.push_back(argument.value);
    }
    return false;
  });
  return nb::make_tuple(to_numpy(std::move(rows)), to_numpy(std::move(keys)), to_numpy(std::move(types)),
                        to_numpy(std::move(values)));
}

nb::tuple to_json(Pool& pool, Input<uint32_t> handles) {
  Column<int64_t> offsets(1, 0);
  Column<uint8_t> bytes;
  std::string object;
  rewrite(pool, span(handles), [&](size_t, const Arguments& arguments) {
    object.clear();
    append_object(object, pool, arguments);
    bytes.append(reinterpret_cast<const uint8_t*>(object.data()), object.size());
    offsets.push_back(static_cast<int64_t>(bytes.size()));
    return false;
  });
  return nb::make_tuple(to_numpy(std::move(offsets)), to_numpy(std::move(bytes)));
}

template <class Adopt>
nb::object adopt(Pool& pool, Pool& other, Span<uint32_t> ids, Adopt one) {
  require(&pool != &other, "a pool cannot adopt from itself");
  Column<uint32_t> adopted(ids.size);
  {
    nb::gil_scoped_release release;
    std::scoped_lock lock(pool.mutex, other.mutex);
    std::transform(ids.begin(), ids.end(), adopted.begin(), one);
  }
  return to_numpy(std::move(adopted));
}

// These copy under the lock and build Python objects after it, since that can run other code.
nb::str text(Pool& pool, uint64_t id) {
  std::unique_lock lock(pool.mutex);
  const std::string copy(pool.texts.at(id));
  lock.unlock();
  return to_str(copy);
}

nb::dict unpack(Pool& pool, uint32_t handle) {
  nb::dict values;  // made first: filling it allocates nothing that the garbage collector tracks
  std::lock_guard lock(pool.mutex);
  Arguments arguments;
  pool.unpack(handle, arguments);
  for (const Argument& argument : arguments) values[to_str(pool.texts[argument.key])] = to_python(pool, argument);
  return values;
}

}  // namespace

void bind_pool(nb::module_& module) {
  nb::class_<Pool>(module, "Pool")
      .def(nb::init<>())
      .def("__len__",
           [](Pool& pool) {
             std::lock_guard lock(pool.mutex);
             return pool.texts.size();
           })
      .def("intern",
           [](Pool& pool, nb::str text) {
             std::lock_guard lock(pool.mutex);
             return intern(pool, text);
           })
      .def("find",
           [](Pool& pool, std::string_view text) {
             std::lock_guard lock(pool.mutex);
             return static_cast<int32_t>(pool.texts.find(text));
           })
      .def("pack",
           [](Pool& pool, nb::dict arguments) {
             std::lock_guard lock(pool.mutex);
             return pack(pool, arguments);
           })
      .def("text", &text)
      .def("unpack", &unpack)
      .def("column", &column)
      .def("entries", &entries)
      .def("to_json", &to_json)
      .def("set_columns", &set_columns)
      .def("join", &join)
      .def("adopt_texts",
           [](Pool& pool, Pool& other, Input<uint32_t> ids) {
             return adopt(pool, other, span(ids), [&](uint32_t id) { return pool.texts.intern(other.texts.at(id)); });
           })
      .def("adopt_args",
           [](Pool& pool, Pool& other, Input<uint32_t> handles) {
             return adopt(pool, other, span(handles), [&](uint32_t handle) { return pool.adopt(other, handle); });
           })
      .def("__getstate__",
           [](Pool& pool) {
             const std::string bytes = alone(pool, [&] { return pool.serialize(); });
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("__setstate__",
           [](Pool& pool, nb::bytes state) { (new (&pool) Pool())->deserialize({state.c_str(), state.size()}); });
}

}  // namespace kprof
