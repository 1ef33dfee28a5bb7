// Reads a pickle of plain data: dicts, lists, tuples, numbers and texts. It refuses whatever names code.
//
// A number or a text stays in the file, and a container is runs of references. So the time is linear, nothing recurses,
// and the memory is a small multiple of the file. Python's pickletools describes the opcodes.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/column.h"

namespace kprof::snapshot {

class PlainPickle {
 public:
  using Ref = uint32_t;  // the position of a scalar's opcode, or kContainer plus a container's index
  static constexpr Ref kContainer = 1u << 31, kAbsent = kContainer - 1;

  // Throws std::invalid_argument, with words that follow the file's name.
  explicit PlainPickle(std::string_view bytes) : bytes_(bytes), budget_(bytes.size() * 7 / 2 + (1 << 20)) {
    if (bytes.size() >= kAbsent) throw std::invalid_argument("is over the limit of 2 GB for a memory snapshot");
    while (run()) {
    }
    root = pop();
    budget_ += (memo_.size() + longest_stack_ + longest_marks_) * sizeof(Ref);
    memo_ = {}, stack_ = {}, marks_ = {};
  }

  Ref root;

  // Counts memory that is used for this file.
  void charge(size_t bytes) {
    if (bytes > budget_) throw std::invalid_argument("is a pickle that would expand to far more than its size");
    budget_ -= bytes;
  }

  size_t container_count() const { return containers_.size(); }
  static bool is_container(Ref ref) { return ref >= kContainer; }

  // Visits a container's items until `visit` returns false. A dict's keys and values alternate.
  template <class Visit>
  void each(Ref ref, Visit visit) const {
    for (uint32_t run = is_container(ref) ? containers_[ref - kContainer].first : kAbsent; run != kAbsent;) {
      for (uint32_t at = runs_[run].begin; at < runs_[run].end; ++at) {
        if (!visit(items_[at])) return;
      }
      run = runs_[run].next;
    }
  }

  // Only a dict's first keys are searched, since a hostile file could refer to a huge one again and again.
  Ref get(Ref dict, std::string_view key) const {
    Ref found = kAbsent;
    size_t seen = 0;
    bool is_next = false;
    each(dict, [&](Ref item) {
      if (is_next) return found = item, false;
      is_next = seen++ % 2 == 0 && text(item) == key;
      return seen < 2 * kMostKeys;
    });
    return found;
  }

  // Returns the empty text for any other value.
  std::string_view text(Ref ref) const {
    if (ref >= kAbsent || (bytes_[ref] != '\x8c' && bytes_[ref] != 'X')) return {};
    const size_t width = bytes_[ref] == 'X' ? 4 : 1;
    return bytes_.substr(ref + 1 + width, number(ref + 1, width));
  }

  // Returns -1 for any other value, and for a number that is negative or too large to add up.
  int64_t count(Ref ref) const {
    if (ref >= kAbsent) return -1;
    const char opcode = bytes_[ref];
    if (opcode == 'K' || opcode == 'M') return number(ref + 1, opcode == 'K' ? 1 : 2);
    if (opcode == 'J') return std::max(static_cast<int32_t>(number(ref + 1, 4)), -1);
    const size_t width = opcode == '\x8a' ? number(ref + 1, 1) : 0;
    if (!width || width > 8 || bytes_[ref + 1 + width] & 0x80) return -1;
    return number(ref + 2, width) >> 60 ? -1 : static_cast<int64_t>(number(ref + 2, width));
  }

  bool is_true(Ref ref) const { return ref < kAbsent && bytes_[ref] == '\x88'; }

 private:
  static constexpr size_t kMostKeys = 24;

  struct Container {
    uint32_t first = kAbsent, last = kAbsent;  // runs
  };
  struct Run {
    uint32_t begin, end, next;
  };

  // Returns false after the last opcode.
  bool run() {
    const auto here = static_cast<Ref>(at_);
    const auto scalar = [&](size_t size) { skip(size), push(stack_, here); };
    switch (const auto opcode = static_cast<unsigned char>(take(1))) {
      case '.': return false;
      case 0x80: skip(1); break;
      case 0x95: skip(8); break;
      case 'N':
      case 0x88:
      case 0x89: scalar(0); break;
      case 'K': scalar(1); break;
      case 'M': scalar(2); break;
      case 'J': scalar(4); break;
      case 'G': scalar(8); break;
      case 'C':
      case 0x8a:
      case 0x8c: scalar(take(1)); break;
      case 'B':
      case 'X': scalar(take(4)); break;
      case '(': push(marks_, stack_.size()); break;
      case ')':
      case ']':
      case '}': push(stack_, make_container()); break;
      case 'a': extend_top(1); break;
      case 's': extend_top(2); break;
      case 'e':
      case 'u': extend_top(since_mark()); break;
      case 't': make_tuple(since_mark()); break;
      case 0x85:
      case 0x86:
      case 0x87: make_tuple(opcode - 0x84); break;
      case 0x94: remember(memo_.size()); break;
      case 'q': remember(take(1)); break;
      case 'r': remember(take(4)); break;
      case 'h': recall(take(1)); break;
      case 'j': recall(take(4)); break;
      default:
        if (std::string_view("ciobRPQ\x81\x82\x83\x84\x92\x93").find(opcode) == std::string_view::npos) damaged();
        throw std::invalid_argument("is a pickle that names code at byte " + std::to_string(here) +
                                    ", which a memory snapshot never does. None of it was run");
    }
    return true;
  }

  [[noreturn]] void damaged() const { throw std::invalid_argument("is damaged near byte " + std::to_string(at_)); }

  uint64_t number(size_t at, size_t width) const {
    uint64_t value = 0;
    std::memcpy(&value, bytes_.data() + at, width);
    return value;
  }

  void skip(size_t size) {
    if (size > bytes_.size() - at_) throw std::invalid_argument("is cut short. Dump or copy the snapshot again");
    at_ += size;
  }

  uint64_t take(size_t width) { return skip(width), number(at_ - width, width); }

  // A column is charged for its greatest length.
  void push(Column<uint32_t>& column, uint32_t value) {
    size_t& longest = &column == &stack_ ? longest_stack_ : longest_marks_;
    if (column.size() == longest) ++longest, charge(sizeof value);
    column.push_back(value);
  }

  Ref pop() {
    if (!stack_.size()) damaged();
    const Ref top = stack_[stack_.size() - 1];
    return stack_.set_size(stack_.size() - 1), top;
  }

  size_t since_mark() {
    if (!marks_.size() || marks_[marks_.size() - 1] > stack_.size()) damaged();
    marks_.set_size(marks_.size() - 1);
    return stack_.size() - marks_[marks_.size()];
  }

  Ref make_container() {
    charge(sizeof(Container));
    containers_.push_back({});
    return kContainer + static_cast<Ref>(containers_.size() - 1);
  }

  void move_into(Ref target, size_t count) {
    if (!is_container(target) || count > stack_.size()) damaged();
    if (!count) return;
    charge(sizeof(Run) + count * sizeof(Ref));
    const auto run = static_cast<uint32_t>(runs_.size()), begin = static_cast<uint32_t>(items_.size());
    stack_.set_size(stack_.size() - count);
    items_.append(stack_.end(), count);
    runs_.push_back({begin, static_cast<uint32_t>(items_.size()), kAbsent});
    Container& container = containers_[target - kContainer];
    (container.last == kAbsent ? container.first : runs_[container.last].next) = run;
    container.last = run;
  }

  void extend_top(size_t count) {
    if (count >= stack_.size()) damaged();
    move_into(stack_[stack_.size() - 1 - count], count);
  }

  void make_tuple(size_t count) {
    const Ref tuple = make_container();
    move_into(tuple, count);
    push(stack_, tuple);
  }

  // Python numbers what it remembers in order.
  void remember(size_t index) {
    if (index != memo_.size() || !stack_.size()) damaged();
    charge(sizeof(Ref));
    memo_.push_back(stack_[stack_.size() - 1]);
  }

  void recall(size_t index) {
    if (index >= memo_.size()) damaged();
    push(stack_, memo_[index]);
  }

  const std::string_view bytes_;
  size_t at_ = 0, budget_, longest_stack_ = 0, longest_marks_ = 0;
  Column<Container> containers_;
  Column<Run> runs_;
  Column<Ref> items_, memo_, stack_;
  Column<uint32_t> marks_;
};

}  // namespace kprof::snapshot
