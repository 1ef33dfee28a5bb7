// Interned byte strings. Ids count up from 0, which is the empty string.
#pragma once

#include <stdexcept>
#include <string_view>

#include "core/id_map.h"

namespace kprof {

class Texts {
 public:
  Texts() : slots_(256, Slot{0, kNone}) {
    offsets_.push_back(0);
    bytes_.reserve(0);
    intern("");
  }

  uint32_t size() const { return static_cast<uint32_t>(offsets_.size() - 1); }
  size_t byte_count() const { return bytes_.size(); }

  std::string_view operator[](uint32_t id) const {
    return {bytes_.data() + offsets_[id], static_cast<size_t>(offsets_[id + 1] - offsets_[id])};
  }
  std::string_view at(uint64_t id) const {
    if (id >= size()) throw std::out_of_range("no such text");
    return (*this)[static_cast<uint32_t>(id)];
  }

  // Returns the id of `text`, or kNone.
  uint32_t find(std::string_view text) const { return slots_[locate(text, hash(text))].id; }

  uint32_t intern(std::string_view text) {
    const uint32_t code = hash(text);
    Slot& slot = slots_[locate(text, code)];
    return slot.id != kNone ? slot.id : add(slot, text, code);
  }

 private:
  struct Slot {
    uint32_t hash;
    uint32_t id;
  };

  static uint32_t hash(std::string_view text) {
    constexpr uint64_t kLeft = 0xa0761d6478bd642f, kRight = 0xe7037ed1a0b428db;
    const char* bytes = text.data();
    size_t size = text.size();
    uint64_t state = kRight + size, first = 0, second = 0;
    if (size >= 8) {
      for (; size > 16; bytes += 16, size -= 16) {
        state = mix(load64(bytes) ^ kLeft, load64(bytes + 8) ^ state);
      }
      second = load64(bytes + size - 8);
      first = size >= 8 ? load64(bytes) : 0;
    } else {
      for (size_t i = 0; i < size; ++i) first = first << 8 | static_cast<uint8_t>(bytes[i]);
    }
    return static_cast<uint32_t>(mix(first ^ kLeft, second ^ state));
  }

  size_t locate(std::string_view text, uint32_t code) const {
    const size_t mask = slots_.size() - 1;
    for (size_t index = code & mask;; index = (index + 1) & mask) {
      const Slot& slot = slots_[index];
      if (slot.id == kNone || (slot.hash == code && (*this)[slot.id] == text)) return index;
    }
  }

  [[gnu::noinline]] uint32_t add(Slot& slot, std::string_view text, uint32_t code) {
    const uint32_t id = size();
    if (id == INT32_MAX) throw std::length_error("holds more than 2^31 distinct texts");
    bytes_.append(text.data(), text.size());
    offsets_.push_back(bytes_.size());
    slot = {code, id};
    if (size_t{id} * 2 > slots_.size()) {
      Column<Slot> old(slots_.size() * 2, Slot{0, kNone});
      std::swap(old, slots_);
      for (const Slot& kept : old) {
        if (kept.id != kNone) slots_[locate((*this)[kept.id], kept.hash)] = kept;
      }
    }
    return id;
  }

  Column<char> bytes_;
  Column<uint64_t> offsets_;
  Column<Slot> slots_;
};

}  // namespace kprof
