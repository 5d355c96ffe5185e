#include "checkpoint/format_1_json.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "io/json_file.h"
#include "tokenizer/pattern.h"

namespace weft::checkpoint {
namespace {

std::string respelled(std::string text) {
  const std::string outside_strings_and_comments =
      R"((?:"(?:[^"\\]|\\.)*+"|//.*|(?s:/\*.*?\*/))(*SKIP)(*FAIL)|)";
  const std::pair<const char*, const char*> spellings[] = {{"#.*", ""},
                                                           {"_", ""},
                                                           {"(?i:true)", "true"},
                                                           {"(?i:false)", "false"},
                                                           {"(?i:nan)", "NaN"},
                                                           {"(?i:none|null)", "null"},
                                                           {"(?i:infinity)", "Infinity"}};
  for (const auto& [loose, strict] : spellings) {
    const std::string pattern = outside_strings_and_comments + loose;
    text = tokenizing::Pattern::regex(pattern).replace_all(text, strict);
  }
  return text;
}

}  // namespace

std::string as_strict_json(const std::string& bytes) {
  for (const bool respell : {false, true}) {
    try {
      std::string text = respell ? respelled(decode_text(bytes, "")) : bytes;
      decode_json(text, "");
      return text;
    } catch (const Error&) {
      continue;
    }
  }
  return bytes;
}

void migrate_json_files(CheckpointState& state) {
  state.config = as_strict_json(state.config);
  for (auto& [name, bytes] : state.side_files) {
    if (name.ends_with(".json")) bytes = as_strict_json(bytes);
  }
}

}  // namespace weft::checkpoint
