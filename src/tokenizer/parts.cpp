#include "tokenizer/parts.h"

#include <fmt/ranges.h>

#include "tokenizer/side_settings.h"
#include "tokenizer/vocabulary_files.h"

namespace weft {

using namespace tokenizing;

Tokenizer::Parts::Parts(const TokenizerFiles& files, const std::string& origin) {
  if (!has_vocabulary(files)) {
    refuse("{} has no tokenizer.json. Set data.tokenizer to a folder with one, or to `bytes`.",
           origin);
  }
  Json spec = tokenizer_spec(files, origin);
  const Json settings = side_settings(files, origin);
  const bool has_json = files.contains("tokenizer.json");
  const std::string name = (has_json ? "tokenizer.json of " : "the vocabulary files of ") + origin;
  try {
    add_side_tokens(spec, settings);
    override_steps(spec, settings);
    normalizer = Normalizer(spec["normalizer"]);
    pre_tokenizer = PreTokenizer(spec["pre_tokenizer"]);
    templates = Templates(spec["post_processor"]);
    decoder = Decoder(spec["decoder"]);
    read_model(spec.at("model"));
    read_added_tokens(spec["added_tokens"], value_or(settings, "split_special_tokens", false));
    truncates_left = value_or<std::string>(settings, "truncation_side", "") == "left";
    const auto unfollowed =
        unfollowed_settings(spec, settings, !templates.before.empty(), !templates.after.empty());
    if (!unfollowed.empty()) {
      note = fmt::format("weft follows {}, and not {} in tokenizer_config.json.", name,
                         fmt::join(unfollowed, ", "));
    }
  } catch (const Error& error) {
    refuse("{}: {}", name, error.what());
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    refuse("{}, or a side file of it, is not as transformers writes it:{}", name,
           cause.substr(cause.find(']') + 1));
  }
  is_bytes = has_json && files.at("tokenizer.json") == bytes_tokenizer_json();
  mask_token = token_with_role(settings, "mask_token");
  end_token = named_end_token(files, origin);
}

void Tokenizer::Parts::read_model(const Json& spec) {
  const char* implied = spec.contains("merges")                     ? "BPE"
                        : spec.contains("max_input_chars_per_word") ? "WordPiece"
                                                                    : "of no type";
  const auto type = value_or<std::string>(spec, "type", implied);
  if (type != "BPE" && type != "WordPiece") refuse_component("model", type);

  const auto& tokens = spec.at("vocab").get_ref<const Json::object_t&>();
  vocabulary.reserve(tokens.size());
  for (const auto& [token, id] : tokens) {
    vocabulary.emplace(token, token_id(id));
    spell(token_id(id), token);
  }
  if (type == "BPE") {
    model = make_bpe(spec, vocabulary, pre_tokenizer.byte_level());
  } else {
    if (pre_tokenizer.byte_level()) refuse_component("model", "WordPiece after ByteLevel");
    model = make_word_piece(spec, vocabulary);
  }
}

void Tokenizer::Parts::read_added_tokens(const Json& list, bool split_special) {
  // The library numbers new tokens in the order of the list, whatever ids the file gives them.
  auto next_id = narrow<int32_t>(std::ssize(vocabulary));
  for (const Json& entry : list) {
    const auto content = entry.at("content").get<std::string>();
    if (content.empty() || added.contains(content)) continue;
    if (value_or(entry, "single_word", false)) {
      refuse_component("added token option", "single_word (of " + content + ")");
    }
    const AddedTokens::Token token{.id = find_token(vocabulary, content).value_or(next_id),
                                   .takes_spaces_before = value_or(entry, "lstrip", false),
                                   .takes_spaces_after = value_or(entry, "rstrip", false)};
    next_id = std::max(next_id, token.id + 1);
    const bool special = value_or(entry, "special", false);
    const bool normalized = value_or(entry, "normalized", !special);
    const std::string spelling = normalized ? normalizer.apply(content, Place::start) : content;
    if (!special || !split_special) {
      (normalized ? added_when_normalized : added_as_written).add(spelling, token);
    }
    added.emplace(content, token.id);
    spell(token.id, spelling);
    if (special) special_ids.push_back(token.id);
  }
}

void Tokenizer::Parts::spell(int32_t id, std::string spelling) {
  if (id >= std::ssize(spellings)) spellings.resize(id + 1);
  spellings[id] = std::move(spelling);
}

}  // namespace weft
