#include "io/json_file.h"

#include <algorithm>
#include <cctype>
#include <istream>
#include <nlohmann/json.hpp>

#include "base/words.h"
#include "io/utf8.h"

namespace weft {
namespace {

using nlohmann::json;

/// Strings that start so carry the numbers that JSON lacks through the parser.
constexpr std::string_view non_finite_mark = "\xEF\xB7\x90non-finite ";

/// Lets the builder ask how far the parser has read.
class ViewBuffer : public std::streambuf {
 public:
  explicit ViewBuffer(std::string_view text) {
    char* begin = const_cast<char*>(text.data());
    setg(begin, begin, begin + text.size());
  }
  size_t offset() const { return gptr() - eback(); }
};

/// Builds the value as nlohmann's own parser would, but minds depth and repeated keys.
class Builder {
 public:
  json root = json::object();
  std::string fault;

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool binary(json::binary_t& /*value*/) { return false; }
  bool string(std::string& value) {
    if (!value.starts_with(non_finite_mark)) return add(std::move(value));
    return add(std::strtod(value.c_str() + non_finite_mark.size(), nullptr));
  }
  bool key(std::string& name) {
    open_.back().key = std::move(name);
    return true;
  }
  bool start_object(size_t /*size*/) { return start(json::object()); }
  bool start_array(size_t /*size*/) { return start(json::array()); }
  bool end_object() { return end(); }
  bool end_array() { return end(); }

  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const json::exception& error) {
    // "[json.exception...] parse error at ...: syntax error while ... - CAUSE; last read: '...'"
    fault = error.what();
    fault = fault.substr(0, fault.find("; last read"));
    const size_t dash = fault.find(" - ");
    fault = "not valid JSON: " + fault.substr(dash != fault.npos ? dash + 3 : fault.find("] ") + 2);
    return false;
  }

 private:
  struct Open {
    json value;
    std::string key;
  };

  bool start(json empty) {
    if (std::ssize(open_) == max_json_depth) {
      fault = fmt::format("JSON is nested more than {} deep", max_json_depth);
      return false;
    }
    open_.push_back({std::move(empty), {}});
    return true;
  }

  bool end() {
    json value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }

  bool add(json value) {
    if (open_.empty()) {
      root = std::move(value);
      return true;
    }
    Open& parent = open_.back();
    if (parent.value.is_array()) {
      parent.value.push_back(std::move(value));
      return true;
    }
    const auto [slot, is_new] = parent.value.get_ref<json::object_t&>().try_emplace(parent.key);
    if (is_new) {
      slot->second = std::move(value);
    } else if (slot->second != value) {
      fault = fmt::format("\"{}\" is given twice, with different values", parent.key);
      return false;
    }
    return true;
  }

  std::vector<Open> open_;
};

bool is_word_byte(char byte) {
  return std::isalnum(static_cast<unsigned char>(byte)) != 0 || byte == '_' || byte == '-' ||
         byte == '.';
}

std::string strict_word(std::string_view word) {
  std::string lower = folded(word);
  if (lower == "true" || lower == "false" || lower == "null") return lower;
  if (lower == "none") return "null";
  if (lower == "nan" || lower == "infinity" || lower == "-infinity") {
    return fmt::format("\"{}{}\"", non_finite_mark, lower);
  }
  if (lower.find_first_not_of("-0123456789_") != std::string::npos) return std::string(word);
  std::erase(lower, '_');
  return lower;
}

size_t string_size(std::string_view text) {
  size_t at = 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

/// Rewrites what people and Python add to JSON, keeping every line where it is.
std::string to_strict_json(std::string_view text) {
  std::string out;
  size_t open_comma = std::string::npos;
  while (!text.empty()) {
    size_t size = 1;
    if (text[0] == '#' || text.starts_with("//")) {
      size = std::min(text.find('\n'), text.size());
    } else if (text.starts_with("/*") && text.find("*/", 2) == std::string_view::npos) {
      return out += text;
    } else if (text.starts_with("/*")) {
      size = text.find("*/", 2) + 2;
      out += ' ';
      out.append(std::count(text.begin(), text.begin() + size, '\n'), '\n');
    } else if (std::isspace(static_cast<unsigned char>(text[0])) != 0) {
      out += text[0];
    } else {
      if ((text[0] == '}' || text[0] == ']') && open_comma != out.npos) out[open_comma] = ' ';
      open_comma = text[0] == ',' ? out.size() : out.npos;
      if (is_word_byte(text[0])) {
        size = std::find_if_not(text.begin(), text.end(), is_word_byte) - text.begin();
        out += strict_word(text.substr(0, size));
      } else {
        if (text[0] == '"') size = string_size(text);
        out += text.substr(0, size);
      }
    }
    text.remove_prefix(size);
  }
  if (open_comma != out.npos) out[open_comma] = ' ';
  return out;
}

/// The end of the line up to `offset`, to show where the fault is.
std::string_view text_before(std::string_view text, size_t offset) {
  constexpr size_t shown = 30;
  while (offset < text.size() && is_continuation(text[offset])) ++offset;
  const size_t start = character_start(text, offset - std::min(offset, shown));
  text = without_blanks(text.substr(start, offset - start));
  const auto control =
      std::find_if(text.rbegin(), text.rend(), [](unsigned char byte) { return byte < ' '; });
  return without_blanks(text.substr(text.rend() - control));
}

bool build(std::string_view text, Builder& builder, size_t& offset) {
  ViewBuffer buffer(text);
  std::istream stream(&buffer);
  const bool parsed = json::sax_parse(stream, &builder);
  offset = buffer.offset();
  // The parser takes a zero byte for the end, and would drop what follows.
  if (parsed && offset < text.size()) builder.fault = "not valid JSON: a zero byte";
  return builder.fault.empty();
}

}  // namespace

json parse_json(std::string_view text, const std::string& name, int64_t first_line) {
  size_t offset = 0;
  if (Builder builder; build(text, builder, offset)) return std::move(builder.root);

  const std::string strict = to_strict_json(text);
  if (without_blanks(strict).empty()) refuse("{} is empty, where JSON is expected.", name);
  Builder builder;
  if (build(strict, builder, offset)) return std::move(builder.root);
  const std::string_view read = std::string_view(strict).substr(0, std::max<size_t>(offset, 1) - 1);
  refuse("{}:{}: {}, at `{}`", name, first_line + std::count(read.begin(), read.end(), '\n'),
         builder.fault, text_before(strict, offset));
}

json decode_json(std::string_view bytes, const std::string& name) {
  return parse_json(decode_text(bytes, name), name);
}

json read_json_file(const std::filesystem::path& file, int64_t max_bytes) {
  return decode_json(read_file_bytes(file, max_bytes), file.string());
}

std::string json_file_text(const json& value) {
  return value.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

}  // namespace weft
