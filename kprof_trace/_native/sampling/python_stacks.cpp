// This is the one file that includes the interpreter's private headers, so it is compiled apart from the rest.
#define Py_BUILD_CORE
#include <Python.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif

#include <algorithm>
#include <cstring>

#include "core/unicode.h"
#include "sampling/python_stacks.h"

namespace kprof::sampling {
namespace {

constexpr size_t kMostThreads = 4096, kMostDepth = 2000, kMostFrames = 48, kMostCodes = 4096;
constexpr Py_ssize_t kLongestText = 1000, kLongestLineTable = 1 << 22;

uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Returns the addresses of a frame's code and of its current instruction.
std::pair<uintptr_t, uintptr_t> position_of(const _PyInterpreterFrame& frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return {frame.f_executable.bits & ~uintptr_t{3}, address_of(frame.instr_ptr)};
#elif PY_VERSION_HEX >= 0x030D0000
  return {address_of(frame.f_executable), address_of(frame.instr_ptr)};
#else
  return {address_of(frame.f_code), address_of(frame.prev_instr)};
#endif
}

// From 3.12 on, the interpreter puts a frame of its own wherever C calls Python.
bool is_entry([[maybe_unused]] const _PyInterpreterFrame& frame) {
#if PY_VERSION_HEX >= 0x030C0000
  return frame.owner > FRAME_OWNED_BY_FRAME_OBJECT;
#else
  return false;
#endif
}

// CPython's InternalDocs/code_objects.md describes the table. Only the first byte of an entry has its top bit set.
int line_at(std::string_view table, int line, intptr_t offset) {
  for (size_t at = 0; at < table.size() && offset >= 0;) {
    const auto first = static_cast<uint8_t>(table[at++]);
    const int form = first >> 3 & 15;
    if (form == 13 || form == 14) {
      uint32_t number = 0;
      for (int shift = 0; at < table.size() && shift < 32; shift += 6) {
        number |= static_cast<uint32_t>(table[at] & 63) << shift;
        if (!(table[at++] & 64)) break;
      }
      line += number & 1 ? -static_cast<int>(number >> 1) : static_cast<int>(number >> 1);
    } else if (form >= 10 && form <= 12) {
      line += form - 10;
    }
    while (at < table.size() && !(table[at] & 128)) ++at;
    offset -= 2 * ((first & 7) + 1);
  }
  return line;
}

// Tells a code object from an earlier one at its address.
uint64_t identity_of(const PyCodeObject& code) {
  uint64_t identity = code.ob_base.ob_size << 32 | static_cast<uint32_t>(code.co_firstlineno);
  for (const PyObject* part : {code.co_filename, code.co_name, code.co_linetable}) {
    identity = identity * 0x9E3779B97F4A7C15 + address_of(part);
  }
  return identity;
}

bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

std::string utf8_of(std::string_view units, size_t width) {
  std::string result;
  for (size_t at = 0; at < units.size(); at += width) {
    uint32_t point = 0;
    std::memcpy(&point, &units[at], width);
    const bool is_valid = point >= ' ' && point <= 0x10FFFF && (point < 0xD800 || point > 0xDFFF);
    append_code_point(result, is_valid ? point : 0xFFFD);
  }
  return result;
}

// `spare` holds the text if it has to be converted.
std::string_view view_of(PyObject* text, std::string& spare) {
  const size_t width = PyUnicode_KIND(text);
  const std::string_view units(static_cast<const char*>(PyUnicode_DATA(text)), PyUnicode_GET_LENGTH(text) * width);
  return PyUnicode_IS_ASCII(text) ? units : spare = utf8_of(units, width);
}

const std::vector<std::string>* libraries = nullptr;

// This follows knowledge/frames.py.
bool is_library(std::string_view path) {
  const auto begins_with = [&](std::string_view start) { return path.substr(0, start.size()) == start; };
  const auto has = [&](std::string_view part) { return path.find(part) != path.npos; };
  if (begins_with("<")) return !begins_with("<stdin") && !begins_with("<ipython-input");
  return std::any_of(libraries->begin(), libraries->end(), begins_with) || has("torchinductor_") ||
         (has("/lib/python3.") && !has("-packages/"));
}

}  // namespace

void set_libraries(std::vector<std::string> folders) {
  if (!libraries) libraries = new std::vector<std::string>(std::move(folders));
}

uint64_t own_line(char* text, size_t room) {
  const PyThreadState* const state = PyGILState_GetThisThreadState();
  if (!state) return 0;
#if PY_VERSION_HEX >= 0x030D0000
  const _PyInterpreterFrame* frame = state->current_frame;
#else
  const _PyInterpreterFrame* frame = state->cframe->current_frame;
#endif
  for (std::string path, function; frame; frame = frame->previous) {
    if (is_entry(*frame)) continue;
    const auto [address, instruction] = position_of(*frame);
    const auto* code = reinterpret_cast<const PyCodeObject*>(address);
    if (!PyCode_Check(code) || is_library(view_of(code->co_filename, path))) continue;
    if (text) {
      const std::string_view table(PyBytes_AS_STRING(code->co_linetable), PyBytes_GET_SIZE(code->co_linetable));
      const auto offset = static_cast<intptr_t>(instruction - address - offsetof(PyCodeObject, co_code_adaptive));
      const std::string line = std::string(view_of(code->co_filename, path)) + '(' +
                               std::to_string(line_at(table, code->co_firstlineno, offset)) +
                               "): " + std::string(view_of(code->co_name, function));
      text[line.copy(text, room - 1)] = '\0';
    }
    return identity_of(*code) * 0x9E3779B97F4A7C15 + instruction;
  }
  return 0;
}

template <class T>
bool StackReader::read(const void* address, T& target) {
  return memory_.read(&target, sizeof target, address_of(address));
}

bool StackReader::read_frame(uintptr_t address, void* target, size_t size) {
  const uintptr_t offset = address % kPage, page = address - offset;
  if (offset + size > kPage) return memory_.read(target, size, address);
  if (page != page_address_) page_address_ = memory_.read(page_, kPage, page) ? page : 0;
  std::memcpy(target, page_ + offset, size);
  return page_address_;
}

std::optional<std::string> StackReader::read_text(const void* address) {
  PyASCIIObject text;
  if (!read(address, text) || text.ob_base.ob_type != &PyUnicode_Type || !text.state.compact) return {};
  const size_t width = text.state.kind, length = std::clamp<Py_ssize_t>(text.length, 0, kLongestText);
  const size_t header = text.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
  std::string units(length * width, '\0');
  if (width > sizeof(uint32_t) || !memory_.read(units.data(), units.size(), address_of(address) + header)) return {};
  return utf8_of(units, width);
}

StackReader::Code* StackReader::code_at(uintptr_t address) {
  const auto known = codes_.find(address);
  if (known != codes_.end() && known->second.is_plumbing) return &known->second;  // those are never freed
  PyCodeObject code;
  if (!read(reinterpret_cast<void*>(address), code) || code.ob_base.ob_base.ob_type != &PyCode_Type) return nullptr;
  const intptr_t bytes = 2 * code.ob_base.ob_size;
  const uint64_t identity = identity_of(code);
  if (known != codes_.end() && known->second.identity == identity) return &known->second;

  const auto path = read_text(code.co_filename), function = read_text(code.co_name);
  PyVarObject table;
  if (!path || !function || !read(code.co_linetable, table) || table.ob_base.ob_type != &PyBytes_Type) return nullptr;
  std::string lines(std::clamp<Py_ssize_t>(table.ob_size, 0, kLongestLineTable), '\0');
  const uintptr_t contents = address_of(code.co_linetable) + offsetof(PyBytesObject, ob_sval);
  if (!memory_.read(lines.data(), lines.size(), contents)) return nullptr;
  // Two of every three frames in a model only pass on the call of a module.
  // From 3.13 on, the interpreter also puts one of its own, with no real file, around a call of __init__.
  const bool is_plumbing =
      (ends_with(*path, "/torch/nn/modules/module.py") && ends_with(*function, "_call_impl")) || *path == "__init__";
  if (codes_.size() >= kMostCodes) codes_.clear();
  return &(codes_[address] = {identity, *path, *function, std::move(lines), code.co_firstlineno, bytes, is_plumbing});
}

std::vector<PythonThread> StackReader::threads() {
  std::vector<PythonThread> found;
  PyInterpreterState* interpreter = PyInterpreterState_Main();
  PyThreadState state;
  for (auto* at = interpreter ? PyInterpreterState_ThreadHead(interpreter) : nullptr;
       at && found.size() < kMostThreads && read(at, state) && state.interp == interpreter; at = state.next) {
    found.push_back({address_of(at), static_cast<pid_t>(state.native_thread_id)});
  }
  return found;
}

std::optional<std::string> StackReader::stack_of(PythonThread thread) {
  PyThreadState state;
  if (!read(reinterpret_cast<void*>(thread.state), state) || static_cast<pid_t>(state.native_thread_id) != thread.id) {
    return {};
  }
#if PY_VERSION_HEX >= 0x030D0000
  const _PyInterpreterFrame* next = state.current_frame;
#else
  _PyCFrame on_c_stack;
  if (!read(state.cframe, on_c_stack)) return {};
  const _PyInterpreterFrame* next = on_c_stack.current_frame;
#endif
  std::vector<std::pair<uintptr_t, uintptr_t>> positions;  // all are taken first, before the thread has moved far
  page_address_ = 0;
  _PyInterpreterFrame frame;
  for (size_t depth = 0; next && depth < kMostDepth; ++depth, next = frame.previous) {
    if (!read_frame(address_of(next), &frame, offsetof(_PyInterpreterFrame, localsplus))) return {};
    if (!is_entry(frame)) positions.push_back(position_of(frame));
  }

  std::string stack;
  for (size_t at = 0, count = 0; at < positions.size() && count < kMostFrames; ++at) {
    const auto [address, instruction] = positions[at];
    Code* code = code_at(address);
    const auto offset = static_cast<intptr_t>(instruction - address - offsetof(PyCodeObject, co_code_adaptive));
    if (!code || offset < -2 || offset >= code->bytes) return {};
    if (code->is_plumbing) continue;
    std::string& text = code->frames[offset];
    if (text.empty()) {
      const int line = line_at(code->line_table, code->first_line, offset);
      text = code->path + '(' + std::to_string(line) + "): " + code->function;
    }
    stack.append(count++ ? "\n" : "").append(text);
  }
  return stack;
}

}  // namespace kprof::sampling
