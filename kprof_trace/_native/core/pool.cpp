#include "core/pool.h"

namespace kprof {

Pool::Pool() {
  shapes_.push_back({0, 0, 0, Type::kAbsent});
  words_.push_back(0);
}

uint32_t Pool::extend_shape(uint32_t shape, uint32_t key, Type type) {
  uint32_t& child = children_.at(uint64_t{shape} << 34 | uint64_t{key} << 3 | static_cast<uint8_t>(type));
  if (child == kNone) {
    if (shapes_.size() >= 1u << 30) throw std::length_error("holds more than 2^30 sets of argument names");
    child = static_cast<uint32_t>(shapes_.size());
    shapes_.push_back({shape, key, shapes_[shape].length + 1, type});
  }
  return child;
}

uint32_t Pool::pack(const Arguments& arguments) {
  if (arguments.empty()) return 0;
  const size_t handle = words_.size();
  if (handle + arguments.size() >= UINT32_MAX) throw std::length_error("holds more than 2^32 arguments");
  int64_t* word = words_.grow(arguments.size() + 1);
  uint32_t shape = 0;
  for (const Argument& argument : arguments) {
    shape = extend_shape(shape, argument.key, argument.type);
    *++word = argument.value;
  }
  words_[handle] = shape;
  return static_cast<uint32_t>(handle);
}

void Pool::unpack(uint32_t handle, Arguments& arguments) const {
  const Shape* shape = &shapes_[shape_at(handle)];
  const size_t first = arguments.size();
  arguments.resize(first + shape->length);
  for (; shape->length; shape = &shapes_[shape->parent]) {
    arguments[first + shape->length - 1] = {shape->key, shape->type, words_[handle + shape->length]};
  }
}

void Pool::column(Span<uint32_t> handles, uint32_t key, uint8_t* types, int64_t* values) const {
  // For each shape, its nearest ancestor that adds the key. Parents come before their children.
  Column<uint32_t> holder(shapes_.size(), 0);
  for (uint32_t shape = 1; shape < shapes_.size(); ++shape) {
    holder[shape] = shapes_[shape].key == key ? shape : holder[shapes_[shape].parent];
  }
  for (size_t row = 0; row < handles.size; ++row) {
    const Shape& shape = shapes_[holder[shape_at(handles[row])]];
    types[row] = static_cast<uint8_t>(shape.type);
    values[row] = shape.length ? words_[handles[row] + shape.length] : 0;
  }
}

uint32_t Pool::adopt(const Pool& other, uint32_t handle) {
  if (!handle) return 0;
  Arguments arguments;
  other.unpack(handle, arguments);
  for (Argument& argument : arguments) {
    argument.key = texts.intern(other.texts[argument.key]);
    if (is_text(argument.type)) argument.value = texts.intern(other.texts.at(argument.value));
  }
  return pack(arguments);
}

// The serialized form passes between processes of one installation. It is never a file format.
std::string Pool::serialize() const {
  std::string bytes;
  auto put = [&](uint64_t word) { bytes.append(reinterpret_cast<const char*>(&word), sizeof word); };
  put(texts.size());
  for (uint32_t id = 1; id < texts.size(); ++id) {
    put(texts[id].size());
    bytes.append(texts[id]);
  }
  put(shapes_.size());
  for (size_t id = 1; id < shapes_.size(); ++id) {
    put(shapes_[id].parent);
    put(shapes_[id].key);
    put(static_cast<uint8_t>(shapes_[id].type));
  }
  bytes.append(reinterpret_cast<const char*>(words_.data() + 1), (words_.size() - 1) * sizeof(int64_t));
  return bytes;
}

void Pool::deserialize(std::string_view bytes) {
  auto take = [&](size_t size) {
    if (size > bytes.size()) throw std::invalid_argument("a pickled pool is cut short");
    const std::string_view taken = bytes.substr(0, size);
    bytes.remove_prefix(size);
    return taken;
  };
  auto word = [&] { return load64(take(8).data()); };
  for (uint64_t count = word(); count > 1; --count) texts.intern(take(word()));
  for (uint64_t count = word(); count > 1; --count) {
    const auto parent = static_cast<uint32_t>(word());
    const auto key = static_cast<uint32_t>(word());
    extend_shape(parent, key, static_cast<Type>(word()));
  }
  const size_t count = bytes.size() / sizeof(int64_t);
  std::memcpy(words_.grow(count), bytes.data(), count * sizeof(int64_t));
}

void set_argument(Arguments& arguments, const Argument& argument) {
  for (Argument& existing : arguments) {
    if (existing.key == argument.key) {
      existing = argument;
      return;
    }
  }
  arguments.push_back(argument);
}

}  // namespace kprof
