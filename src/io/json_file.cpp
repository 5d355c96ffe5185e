#include "io/json_file.h"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/words.h"
#include "io/utf8.h"

namespace weft {
namespace {

using nlohmann::json;

/// Builds nlohmann's tree from RapidJSON's events, and checks the depth and repeated keys.
class TreeBuilder : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, TreeBuilder> {
 public:
  json root = json::object();
  std::string fault;

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): a handler is meant to hide these.
  bool Null() { return add(nullptr); }
  bool Bool(bool value) { return add(value); }
  /// Numbers come as text, because RapidJSON 1.1 does not round every one correctly.
  bool RawNumber(const char* text, unsigned size, bool /*copy*/) {
    if (const auto count = as_number<uint64_t>({text, size})) return add(*count);
    if (const auto integer = as_number<int64_t>({text, size})) return add(*integer);
    if (const auto real = as_number<double>({text, size})) return add(*real);
    fault = "the number is out of range";
    return false;
  }
  /// Python writes each non-UTF-8 byte of a path as a lone surrogate, which becomes U+FFFD here.
  bool String(const char* text, unsigned size, bool /*copy*/) {
    return add(as_valid_utf8({text, size}));
  }
  bool Key(const char* text, unsigned size, bool /*copy*/) {
    open_.back().key = as_valid_utf8({text, size});
    return true;
  }
  bool StartObject() { return start(json::object()); }
  bool StartArray() { return start(json::array()); }
  bool EndObject(unsigned /*members*/) { return end(); }
  bool EndArray(unsigned /*elements*/) { return end(); }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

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

/// The rest of the line from `offset` on, to show where the fault is.
std::string_view text_from(std::string_view text, size_t offset) {
  constexpr size_t shown = 30;
  text.remove_prefix(character_start(text, offset));
  text = text.substr(0, character_start(text, shown));
  const auto is_control = [](unsigned char byte) { return byte < ' '; };
  return text.substr(0, std::ranges::find_if(text, is_control) - text.begin());
}

/// Python writes half a surrogate pair where a string was cut. RapidJSON refuses a lone first half,
/// even in a field that weft does not use, so its escape becomes that of U+FFFD.
std::string without_lone_surrogates(std::string text) {
  const auto is_between = [&](size_t at, std::string_view first, std::string_view last) {
    const std::string escape = folded(text.substr(std::min(at, text.size()), 6));
    return escape.size() == 6 && escape >= first && escape <= last;
  };
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    if (is_between(at, "\\ud800", "\\udbff") && !is_between(at + 6, "\\udc00", "\\udfff")) {
      text.replace(at + 2, 4, "fffd");
    }
  }
  return text;
}

}  // namespace

json parse_json(std::string_view text, const std::string& name) {
  using namespace rapidjson;
  constexpr unsigned flags = kParseCommentsFlag | kParseTrailingCommasFlag | kParseNanAndInfFlag |
                             kParseNumbersAsStringsFlag;
  require_utf8(text, name, 1);
  const std::string mended = without_lone_surrogates(std::string(text));
  MemoryStream stream(mended.data(), mended.size());
  TreeBuilder builder;
  const ParseResult result = Reader().Parse<flags>(stream, builder);
  // The parser takes a zero byte for the end, and would drop what follows.
  const size_t offset = result.IsError() ? result.Offset() : stream.Tell();
  if (!result.IsError() && offset == text.size()) return std::move(builder.root);
  if (result.Code() == kParseErrorDocumentEmpty && offset == text.size()) {
    refuse("{} is empty, where JSON is expected.", name);
  }
  std::string_view cause = result.IsError() ? GetParseError_En(result.Code()) : "a zero byte";
  if (cause.ends_with('.')) cause.remove_suffix(1);
  const std::string_view rest = text_from(text, offset);
  refuse("{}:{}: {}{}", name, 1 + std::ranges::count(text.substr(0, offset), '\n'),
         builder.fault.empty() ? fmt::format("not valid JSON: {}", cause) : builder.fault,
         without_blanks(rest).empty() ? "" : fmt::format(", at `{}`", rest));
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
