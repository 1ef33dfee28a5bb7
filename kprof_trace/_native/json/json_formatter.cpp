#include "json/json_formatter.h"

#include <charconv>
#include <cmath>

#include "core/unicode.h"

namespace kprof {
namespace {

void append_real(std::string& out, double value) {
  if (!std::isfinite(value)) return append_quoted(out, std::isnan(value) ? "nan" : value < 0 ? "-inf" : "inf");
  char digits[32];
  const std::string_view text(digits, std::to_chars(digits, std::end(digits), value).ptr - digits);
  out += text;
  if (text.find_first_of(".e") == text.npos) out += ".0";
}

}  // namespace

void append_object(std::string& out, const Pool& pool, const Arguments& arguments) {
  out += '{';
  for (const Argument& argument : arguments) {
    if (&argument != arguments.data()) out += ',';
    append_quoted(out, pool.texts[argument.key]);
    out += ':';
    switch (argument.type) {
      case Type::kBool: out += argument.value ? "true" : "false"; break;
      case Type::kUint: out += std::to_string(static_cast<uint64_t>(argument.value)); break;
      case Type::kFloat: append_real(out, bit_cast<double>(argument.value)); break;
      case Type::kText: append_quoted(out, pool.texts.at(argument.value)); break;
      case Type::kJson: out += pool.texts.at(argument.value); break;
      default: out += std::to_string(argument.value);
    }
  }
  out += '}';
}

JsonFormatter::JsonFormatter(const Pool& pool, PartView part, Span<uint32_t> order, std::vector<Thread> threads,
                             int64_t base, int64_t first_number, int64_t first_flow)
    : pool_(pool),
      part_(part),
      order_(order),
      threads_(std::move(threads)),
      base_(base),
      first_number_(first_number),
      first_flow_(first_flow),
      position_(order.size) {
  for (uint32_t position = 0; position < order.size; ++position) position_[order[position]] = position;
}

std::string_view JsonFormatter::next(size_t size) {
  out_.clear();
  while (out_.size() < size) {
    if (next_event_ < order_.size) {
      slice(order_[next_event_++]);
    } else if (next_arrow_ < part_.arrow_source.size) {
      const int32_t source = part_.arrow_source[next_arrow_], target = part_.arrow_target[next_arrow_];
      const int64_t id = first_flow_ + static_cast<int64_t>(next_arrow_++);
      flow(source, id, true);
      flow(target, id, false);
    } else if (next_link_ < part_.link_row.size) {
      const size_t link = next_link_++;
      flow(part_.link_row[link], part_.link_id[link], part_.link_outgoing[link]);
    } else if (next_sample_ < part_.sample_time.size) {
      sample(next_sample_++);
    } else {
      break;
    }
  }
  return out_;
}

void JsonFormatter::microseconds(int64_t nanoseconds) {
  if (nanoseconds < 0) throw std::invalid_argument("a time is negative, or a slice ends before it starts");
  out_ += std::to_string(nanoseconds / 1000);
  if (nanoseconds % 1000) out_.append(".").append(std::to_string(1000 + nanoseconds % 1000), 1);
}

void JsonFormatter::open(std::string_view phase, uint32_t track, int64_t time) {
  out_.append(",\n{\"ph\":\"").append(phase).append("\",").append(threads_.at(track).ids).append(",\"ts\":");
  microseconds(time - base_);
}

void JsonFormatter::slice(uint32_t row) {
  open(part_.instant[row] ? "i" : "X", part_.track[row], part_.start[row]);
  if (part_.instant[row]) {
    out_ += ",\"s\":\"t\"";
  } else {
    out_ += ",\"dur\":";
    microseconds(part_.end[row] - part_.start[row]);
  }
  out_ += ",\"cat\":";
  append_quoted(out_, pool_.texts.at(part_.category[row]));
  out_ += ",\"name\":";
  append_quoted(out_, pool_.texts.at(part_.name[row]));
  out_ += ",\"args\":";
  arguments_.clear();
  pool_.unpack(part_.args[row], arguments_);
  append_object(out_, pool_, arguments_);
  out_ += '}';
}

void JsonFormatter::flow(uint32_t row, int64_t id, bool outgoing) {
  open(outgoing ? "s" : "f", part_.track[row], part_.start[row]);
  out_.append(outgoing ? "" : ",\"bp\":\"e\"")
      .append(",\"cat\":\"arrow\",\"name\":\"arrow\",\"id\":")
      .append(std::to_string(id));
  out_.append(",\"args\":{\"slice\":").append(std::to_string(first_number_ + position_[row])).append("}}");
}

void JsonFormatter::sample(size_t index) {
  open("C", part_.sample_track[index], part_.sample_time[index]);
  out_ += ",\"name\":";
  append_quoted(out_, pool_.texts.at(threads_[part_.sample_track[index]].counter));
  out_ += ",\"args\":{\"value\":";
  append_real(out_, part_.sample_value[index]);
  out_ += "}}";
}

}  // namespace kprof
