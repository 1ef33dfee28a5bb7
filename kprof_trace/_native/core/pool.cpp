#include "core/pool.h"

namespace kprof {
namespace {

constexpr size_t kHandleUnit = 2;  // bytes
constexpr size_t kMaxNumberBytes = 9;

// A number of n bytes has n - 1 zeros and a one as its lowest bits, so it is read with one load and
// no loop. One of more than 56 bits follows a zero byte. Both need room for the longest.
char* put_number(char* at, uint64_t number) {
  if (number >> 56) {
    *at = 0;
    std::memcpy(at + 1, &number, 8);
    return at + kMaxNumberBytes;
  }
  const int size = (70 - __builtin_clzll(number | 1)) / 7;
  number = (number << 1 | 1) << (size - 1);
  std::memcpy(at, &number, 8);
  return at + size;
}

uint64_t take_number(const char*& at) {
  const uint64_t word = load64(at);
  const int size = __builtin_ctzll(word | 0x100) + 1;
  at += size;
  if (size == kMaxNumberBytes) return load64(at - 8);
  return word << (64 - 8 * size) >> (64 - 7 * size);
}

// The sign goes in the lowest bit, so that a small negative difference is a small number.
uint64_t difference(int64_t value, int64_t base) {
  const uint64_t wrapped = static_cast<uint64_t>(value) - static_cast<uint64_t>(base);
  return wrapped << 1 ^ -(wrapped >> 63);
}

int64_t with_difference(int64_t base, uint64_t number) {
  return static_cast<int64_t>(static_cast<uint64_t>(base) + (number >> 1 ^ -(number & 1)));
}

}  // namespace

Pool::Pool() {
  shapes_.push_back({0, 0, 0, 0, 0, Type::kAbsent});
  std::memset(lists_.reserve(kHandleUnit + kMaxNumberBytes), 0, kHandleUnit + kMaxNumberBytes);
  put_number(lists_.grow(kHandleUnit), 0);
}

inline uint32_t Pool::extend_shape(uint32_t shape, const Argument& argument) {
  const uint32_t likely = shapes_[shape].latest_child;
  if (likely && shapes_[likely].key == argument.key && shapes_[likely].type == argument.type) return likely;
  uint32_t& child =
      children_.at(uint64_t{shape} << 34 | uint64_t{argument.key} << 3 | static_cast<uint8_t>(argument.type));
  if (child == kNone) {
    if (shapes_.size() >= 1u << 30) throw std::length_error("holds more than 2^30 sets of argument names");
    child = static_cast<uint32_t>(shapes_.size());
    shapes_.push_back({argument.value, shape, argument.key, shapes_[shape].length + 1, 0, argument.type});
  }
  return shapes_[shape].latest_child = child;
}

inline const char* Pool::list_at(uint32_t handle) const {
  if (handle * kHandleUnit >= lists_.size()) throw std::out_of_range("no such argument list");
  return lists_.data() + handle * kHandleUnit;
}

uint32_t Pool::pack(const Arguments& arguments) {
  if (arguments.empty()) return 0;
  const size_t handle = lists_.size() / kHandleUnit;
  if (handle >= UINT32_MAX) throw std::length_error("holds more than 8 GiB of packed arguments");
  differences_.resize(std::max(differences_.size(), arguments.size()));
  uint32_t shape = 0;
  for (size_t index = 0; index < arguments.size(); ++index) {
    shape = extend_shape(shape, arguments[index]);
    differences_[index] = difference(arguments[index].value, shapes_[shape].first_value);
  }
  char* at = put_number(lists_.reserve((arguments.size() + 2) * kMaxNumberBytes + kHandleUnit), shape);
  for (size_t index = 0; index < arguments.size(); ++index) at = put_number(at, differences_[index]);
  lists_.set_size((at - lists_.data() + kHandleUnit - 1) / kHandleUnit * kHandleUnit);
  return static_cast<uint32_t>(handle);
}

void Pool::unpack(uint32_t handle, Arguments& arguments) const {
  const char* at = list_at(handle);
  const Shape* shape = &shapes_[take_number(at)];
  const size_t count = shape->length;
  arguments.resize(arguments.size() + count);
  Argument* const added = arguments.data() + arguments.size() - count;
  for (; shape->length; shape = &shapes_[shape->parent]) {
    added[shape->length - 1] = {shape->key, shape->type, shape->first_value};
  }
  for (size_t index = 0; index < count; ++index) {
    added[index].value = with_difference(added[index].value, take_number(at));
  }
}

void Pool::column(Span<uint32_t> handles, uint32_t key, uint8_t* types, int64_t* values) const {
  // For each shape, its nearest ancestor that adds the key. Parents come before their children.
  Column<uint32_t> holder(shapes_.size(), 0);
  for (uint32_t shape = 1; shape < shapes_.size(); ++shape) {
    holder[shape] = shapes_[shape].key == key ? shape : holder[shapes_[shape].parent];
  }
  for (size_t row = 0; row < handles.size; ++row) {
    const char* at = list_at(handles[row]);
    const Shape& shape = shapes_[holder[take_number(at)]];
    uint64_t number = 0;
    for (uint32_t left = shape.length; left; --left) number = take_number(at);
    types[row] = static_cast<uint8_t>(shape.type);
    values[row] = with_difference(shape.first_value, number);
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
    put(shapes_[id].first_value);
  }
  bytes.append(lists_.data() + kHandleUnit, lists_.size() - kHandleUnit);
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
    const auto type = static_cast<Type>(word());
    extend_shape(parent, {key, type, static_cast<int64_t>(word())});
  }
  lists_.reserve(bytes.size() + kMaxNumberBytes);
  lists_.append(bytes.data(), bytes.size());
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
