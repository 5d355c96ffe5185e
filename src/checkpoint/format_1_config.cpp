#include "checkpoint/format_1_config.h"

#include <utility>

#include "io/utf8.h"
#include "tokenizer/pattern.h"

namespace weft::checkpoint {

std::string migrate_config(std::string config) {
  require_utf8(config, "the checkpoint's config.json", 1);
  const std::string outside_strings_and_comments =
      R"((?:"(?:[^"\\]|\\.)*+"|//.*|(?s:/\*.*?\*/))(*SKIP)(*FAIL)|)";
  const std::pair<const char*, const char*> spellings[] = {
      {"#.*", ""},           {"_", ""},           {"(?i:true)", "true"},
      {"(?i:false)", "false"}, {"(?i:nan)", "NaN"}, {"(?i:none|null)", "null"},
      {"(?i:infinity)", "Infinity"}};
  for (const auto& [loose, strict] : spellings) {
    const auto pattern = tokenizing::Pattern::regex(outside_strings_and_comments + loose);
    config = pattern.replace_all(config, strict);
  }
  return config;
}

}  // namespace weft::checkpoint
