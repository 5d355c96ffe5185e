#include "tokenizer/vocabulary_files.h"

#include <sstream>
#include <tuple>

#include "io/utf8.h"
#include "tokenizer/side_settings.h"

namespace weft::tokenizing {
namespace {

std::vector<std::string> vocabulary_lines(const TokenizerFiles& files, const std::string& name,
                                          const std::string& origin) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  const std::string& text = files.at(name);
  require_utf8(text, name + " of " + origin, 1);
  std::istringstream input(text.substr(text.starts_with(byte_order_mark) ? 3 : 0));
  std::vector<std::string> lines;
  for (std::string line; std::getline(input, line); lines.push_back(line)) {
    if (line.ends_with('\r')) line.pop_back();
  }
  return lines;
}

/// Returns the token that the settings give this role, or else the class's usual one, which is then
/// added as a special token.
std::string special_token(Json& spec, const Json& settings, const char* role, const char* usual) {
  std::string token = token_with_role(settings, role);
  if (token.empty()) token = usual;
  const Json& vocabulary = spec["model"]["vocab"];
  if (vocabulary.contains(token)) {
    spec["added_tokens"].push_back(
        {{"id", vocabulary[token]}, {"content", token}, {"special", true}, {"normalized", false}});
  }
  return token;
}

Json word_piece_spec(const TokenizerFiles& files, const Json& settings, const std::string& origin) {
  Json spec = Json::parse(R"({
    "added_tokens": [], "pre_tokenizer": {"type": "BertPreTokenizer"},
    "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
                   "strip_accents": null, "lowercase": true},
    "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
    "model": {"type": "WordPiece", "continuing_subword_prefix": "##", "vocab": {},
              "max_input_chars_per_word": 100}})");
  uint64_t id = 0;
  for (const std::string& token : vocabulary_lines(files, "vocab.txt", origin)) {
    spec["model"]["vocab"][token] = id++;
  }
  spec["model"]["unk_token"] = special_token(spec, settings, "unk_token", "[UNK]");
  special_token(spec, settings, "pad_token", "[PAD]");
  special_token(spec, settings, "mask_token", "[MASK]");
  Json frame = {{"type", "BertProcessing"}};
  for (const auto& [field, role, usual] :
       {std::tuple("cls", "cls_token", "[CLS]"), std::tuple("sep", "sep_token", "[SEP]")}) {
    const std::string token = special_token(spec, settings, role, usual);
    if (!spec["model"]["vocab"].contains(token)) {
      refuse("vocab.txt of {} lacks {}, so it is not a BERT vocabulary.", origin, token);
    }
    frame[field] = Json::array({token, spec["model"]["vocab"][token]});
  }
  spec["post_processor"] = frame;
  return spec;
}

constexpr std::string_view qwen2_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view qwen3_5_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
    R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// An empty `pattern` stands for GPT-2's split into words.
Json byte_pair_spec(const TokenizerFiles& files, const Json& settings, std::string_view pattern,
                    const std::string& origin) {
  const bool is_qwen = !pattern.empty();
  const Json bytes = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", !is_qwen}};
  Json spec = {{"added_tokens", Json::array()}, {"pre_tokenizer", bytes}, {"decoder", bytes}};
  if (is_qwen) {
    const Json split = {{"type", "Split"},
                        {"pattern", {{"Regex", pattern}}},
                        {"behavior", "Isolated"},
                        {"invert", false}};
    spec["normalizer"] = {{"type", "NFC"}};
    spec["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", Json::array({split, bytes})}};
  }
  std::vector<std::string> merges = vocabulary_lines(files, "merges.txt", origin);
  std::erase_if(merges,
                [](const auto& line) { return line.empty() || line.starts_with("#version"); });
  spec["model"] = {
      {"type", "BPE"}, {"vocab", parse_file(files, "vocab.json", origin)}, {"merges", merges}};
  special_token(spec, settings, "unk_token", "<|endoftext|>");
  return spec;
}

}  // namespace

Json tokenizer_spec(const TokenizerFiles& files, const std::string& origin) {
  if (files.contains("tokenizer.json")) return parse_file(files, "tokenizer.json", origin);
  const Json settings = side_settings(files, origin);
  const Json named = settings.value("tokenizer_class", Json());
  std::string name = named.is_string() ? named.get<std::string>() : "";
  name = name.substr(0, name.rfind("Fast"));
  if (files.contains("vocab.txt") &&
      (name.empty() || name == "BertTokenizer" || name == "DistilBertTokenizer")) {
    return word_piece_spec(files, settings, origin);
  }
  if (files.contains("vocab.json") && files.contains("merges.txt")) {
    const bool is_gpt2 =
        name == "GPT2Tokenizer" ||
        (name.empty() && files.at("vocab.json").find("<|endoftext|>") != name.npos);
    if (is_gpt2) return byte_pair_spec(files, settings, "", origin);
    if (name == "Qwen2Tokenizer") return byte_pair_spec(files, settings, qwen2_words, origin);
    if (name == "Qwen3_5Tokenizer") return byte_pair_spec(files, settings, qwen3_5_words, origin);
  }
  refuse(
      "{} has no tokenizer.json, and weft reads only the vocabulary files of GPT-2, Qwen and BERT. "
      "transformers writes one with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER).",
      origin);
}

}  // namespace weft::tokenizing
