// UTF-8 checking and JSON string quoting.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kprof {

constexpr std::string_view kReplacement = "\xef\xbf\xbd";

// Appends `text`, with U+FFFD for each invalid sequence. Returns whether all of it was valid.
inline bool append_valid_utf8(std::string& out, std::string_view text) {
  bool valid = true;
  for (size_t at = 0; at < text.size();) {
    const auto lead = static_cast<uint8_t>(text[at]);
    const size_t wanted = lead < 0x80 ? 1 : lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf5 ? 4 : 0;
    // The second byte's range excludes overlong forms, surrogates and values past U+10FFFF.
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    size_t found = 1;
    for (; found < wanted && at + found < text.size(); ++found, low = 0x80, high = 0xbf) {
      const auto next = static_cast<uint8_t>(text[at + found]);
      if (next < low || next > high) break;
    }
    out.append(found == wanted ? text.substr(at, found) : kReplacement);
    valid &= found == wanted;
    at += found;
  }
  return valid;
}

inline void append_code_point(std::string& out, uint32_t point) {
  const int tail = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  constexpr uint8_t kLead[] = {0x00, 0xc0, 0xe0, 0xf0};
  out += static_cast<char>(kLead[tail] | point >> 6 * tail);
  for (int i = tail - 1; i >= 0; --i) out += static_cast<char>(0x80 | (point >> 6 * i & 0x3f));
}

inline void append_quoted(std::string& out, std::string_view text) {
  out += '"';
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') {
      out += '\\';
      out += byte;
    } else if (static_cast<uint8_t>(byte) >= 0x20) {
      out += byte;
    } else if (byte == '\n' || byte == '\t' || byte == '\r') {
      out += byte == '\n' ? "\\n" : byte == '\t' ? "\\t" : "\\r";
    } else {
      out += byte < 0x10 ? "\\u000" : "\\u001";
      out += "0123456789abcdef"[byte & 15];
    }
  }
  out += '"';
}

}  // namespace kprof
