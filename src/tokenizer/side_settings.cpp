#include "tokenizer/side_settings.h"

#include "io/json_file.h"

namespace weft::tokenizing {
namespace {

/// The tokens that the settings call special, in the order in which transformers numbers new ones.
std::vector<Json> special_tokens_of(const Json& settings) {
  std::vector<Json> tokens;
  const auto add = [&](const Json& token) {
    if (token.is_string()) tokens.push_back({{"content", token}});
    if (token.contains("content")) tokens.push_back(token);
  };
  for (const std::string role : {"bos", "eos", "unk", "sep", "pad", "cls", "mask"}) {
    add(settings.value(role + "_token", Json()));
  }
  for (const auto& item : settings.items()) {
    if (item.key().ends_with("_token")) add(item.value());
  }
  for (const char* list : {"extra_special_tokens", "additional_special_tokens"}) {
    for (const Json& token : settings.value(list, Json())) add(token);
  }
  for (Json& token : tokens) token["special"] = true;
  return tokens;
}

std::string tokenizer_class(const Json& settings) {
  const auto name = value_or<std::string>(settings, "tokenizer_class", "");
  return name.substr(0, name.rfind("Fast"));
}

bool is_sentence_piece(const Json& spec, const Json& settings) {
  return tokenizer_class(settings).ends_with("LlamaTokenizer") &&
         value_or(spec.at("model"), "byte_fallback", false);
}

}  // namespace

Json parse_file(const TokenizerFiles& files, const std::string& name, const std::string& origin) {
  if (!files.contains(name)) return Json::object();
  Json value = decode_json(files.at(name), name + " of " + origin);
  if (!value.is_object()) refuse("{} of {} does not hold a JSON object.", name, origin);
  return value;
}

Json side_settings(const TokenizerFiles& files, const std::string& origin) {
  Json settings = parse_file(files, "tokenizer_config.json", origin);
  // A config without added_tokens_decoder predates it, and then the two older files take priority.
  const bool is_old = !settings.contains("added_tokens_decoder");
  const Json roles = parse_file(files, "special_tokens_map.json", origin);
  for (const auto& role : roles.items()) {
    if (is_old || !has(settings, role.key().c_str())) settings[role.key()] = role.value();
  }
  if (is_old) settings["added_tokens.json"] = parse_file(files, "added_tokens.json", origin);
  return settings;
}

std::string token_with_role(const Json& settings, const char* role) {
  Json token = settings.value(role, Json());
  if (token.is_object()) token = Json(token["content"]);
  return token.is_string() ? token.get<std::string>() : "";
}

void add_side_tokens(Json& spec, const Json& settings) {
  const std::vector<Json> specials = special_tokens_of(settings);
  const Json listed = settings.value("added_tokens_decoder", Json());
  const Json old = settings.value("added_tokens.json", Json());
  std::map<Json, Json> by_id;
  for (const auto& token : listed.items()) by_id[Json::parse(token.key())] = token.value();
  for (const auto& token : old.items()) {
    const auto same = [&](const Json& special) { return special["content"] == token.key(); };
    by_id[token.value()] = {{"content", token.key()},
                            {"special", std::ranges::any_of(specials, same)}};
  }

  Json& tokens = spec["added_tokens"];
  std::map<Json, size_t> places;
  for (size_t at = 0; at < tokens.size(); ++at) places.emplace(tokens.at(at).at("content"), at);
  const auto add = [&](const Json& token, bool replaces) {
    const auto [place, is_new] = places.emplace(token.at("content"), tokens.size());
    if (is_new || replaces) tokens[place->second] = token;
  };
  for (auto& [id, token] : by_id) {
    token["id"] = id;
    add(token, !listed.is_null());
  }
  for (const Json& token : specials) add(token, false);
}

void override_steps(Json& spec, const Json& settings) {
  const std::string name = tokenizer_class(settings);
  if (name == "PreTrainedTokenizer" || name == "TokenizersBackend") return;
  Json& normalizer = spec["normalizer"];
  Json& splitter = spec["pre_tokenizer"];
  if (is_sentence_piece(spec, settings)) {
    const bool prefix = value_or(settings, "add_prefix_space", true);
    const bool legacy = value_or(settings, "legacy", false);
    // transformers keeps a legacy normalizer for Mistral but not for Llama, so a note names it.
    if (prefix && legacy && !normalizer.is_null()) return;
    normalizer = nullptr;
    splitter = {{"type", "Metaspace"},
                {"replacement", "\u2581"},
                {"add_prefix_space", prefix},
                {"prepend_scheme", legacy ? "always" : "first"},
                {"split", false}};
  } else if (normalizer.contains("type") && normalizer["type"] == "BertNormalizer") {
    for (const auto& [setting, field] :
         {std::pair("do_lower_case", "lowercase"), std::pair("strip_accents", "strip_accents"),
          std::pair("tokenize_chinese_chars", "handle_chinese_chars")}) {
      if (name == "BertTokenizer" || settings.contains(setting)) {
        normalizer[field] = settings.value(setting, Json());
      }
    }
  } else if (name == "GPT2Tokenizer" || name == "Qwen2Tokenizer" ||
             (has(settings, "add_prefix_space") && name != "LlamaTokenizer")) {
    const bool is_sequence = has(splitter, "pretokenizers") && !splitter["pretokenizers"].empty();
    Json& last = is_sequence ? splitter["pretokenizers"].back() : splitter;
    if (has(last, "type") && last["type"] == "ByteLevel") {
      last["add_prefix_space"] = value_or(settings, "add_prefix_space", false);
    }
  }
}

std::vector<std::string> unfollowed_settings(const Json& spec, const Json& settings, bool adds_bos,
                                             bool adds_eos) {
  std::vector<std::string> names;
  // transformers 4 follows these two for some classes, and transformers 5 for none.
  if (settings.value("add_bos_token", Json()) == !adds_bos) names.emplace_back("add_bos_token");
  if (settings.value("add_eos_token", Json()) == !adds_eos) names.emplace_back("add_eos_token");
  if (settings.value("fix_mistral_regex", Json()) == true) names.emplace_back("fix_mistral_regex");
  if (has(settings, "auto_map")) names.emplace_back("auto_map");
  if (is_sentence_piece(spec, settings) && has(spec, "normalizer")) names.emplace_back("legacy");
  // transformers 5 builds these classes' usual steps even for a model that was trained with others.
  const std::string name = tokenizer_class(settings);
  if ((name == "GPT2Tokenizer" && has(spec.at("pre_tokenizer"), "pretokenizers")) ||
      (name == "LlamaTokenizer" && !is_sentence_piece(spec, settings))) {
    names.emplace_back("tokenizer_class");
  }
  // It also builds BERT's template and model from these roles.
  const std::string used = spec.value("post_processor", Json()).dump() +
                           spec.at("model").value("unk_token", Json()).dump();
  for (const char* role : {"cls_token", "sep_token", "unk_token"}) {
    const std::string token = token_with_role(settings, role);
    if (!name.ends_with("BertTokenizer") || token.empty()) continue;
    if (used.find(Json(token).dump()) == std::string::npos) names.emplace_back(role);
  }
  return names;
}

}  // namespace weft::tokenizing
