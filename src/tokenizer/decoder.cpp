#include "tokenizer/decoder.h"

#include <charconv>

#include "io/utf8.h"
#include "tokenizer/byte_alphabet.h"
#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/spec.h"

namespace weft::tokenizing {
namespace {

using Tokens = Decoder::Tokens;

void fuse(Tokens& tokens) {
  std::string text;
  for (const std::string& token : tokens) text += token;
  tokens = {text};
}

void read_byte_alphabet(Tokens& tokens) {
  for (std::string& token : tokens) token = spelt_bytes(token).value_or(token);
  fuse(tokens);
  tokens[0] = as_valid_utf8(tokens[0]);
}

std::optional<char> fallback_byte(const std::string& token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return {};
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return {};
  return static_cast<char>(byte);
}

void read_fallback_bytes(Tokens& tokens) {
  Tokens result;
  std::string bytes;
  const auto finish_run = [&] {
    if (find_invalid_utf8(bytes) != std::string::npos) {
      result.insert(result.end(), bytes.size(), std::string(replacement_character));
    } else if (!bytes.empty()) {
      result.push_back(bytes);
    }
    bytes.clear();
  };
  for (std::string& token : tokens) {
    if (const auto byte = fallback_byte(token)) {
      bytes += *byte;
    } else {
      finish_run();
      result.push_back(std::move(token));
    }
  }
  finish_run();
  tokens = std::move(result);
}

struct Strip {
  std::string content;
  int64_t start = 0;
  int64_t stop = 0;

  void operator()(Tokens& tokens) const {
    if (content.empty()) return;
    for (std::string& token : tokens) {
      for (int64_t i = 0; i < start && token.starts_with(content); ++i) {
        token.erase(0, content.size());
      }
      for (int64_t i = 0; i < stop && token.ends_with(content); ++i) {
        token.resize(token.size() - content.size());
      }
    }
  }
};

struct JoinWordPieces {
  std::string prefix;
  bool tidy = true;

  void operator()(Tokens& tokens) const {
    for (size_t i = 1; i < tokens.size(); ++i) {
      std::string& token = tokens[i];
      if (token.starts_with(prefix)) {
        token.erase(0, prefix.size());
      } else {
        token.insert(0, 1, ' ');
      }
      if (!tidy) continue;
      for (const char* tail : {" .", " ?", " !", " ,", " n't", " 'm", " 's", " 've", " 're"}) {
        if (token.starts_with(tail)) token.erase(0, 1);
      }
    }
  }
};

std::function<void(Tokens&)> decoder_step(const Json& spec, const std::string& type) {
  if (type == "ByteLevel") return read_byte_alphabet;
  if (type == "ByteFallback") return read_fallback_bytes;
  if (type == "Fuse") return fuse;
  if (type == "Strip") return Strip{spec.at("content"), spec.at("start"), spec.at("stop")};
  if (type == "WordPiece") {
    return JoinWordPieces{value_or<std::string>(spec, "prefix", "##"),
                          value_or(spec, "cleanup", true)};
  }
  if (type == "Replace") {
    return [pattern = Pattern::from_json(spec.at("pattern")),
            content = spec.at("content").get<std::string>()](Tokens& tokens) {
      for (std::string& token : tokens) token = pattern.replace_all(token, content);
    };
  }
  if (type != "Metaspace") refuse_component("decoder", type);
  return [mark = Pattern::literal(spec.at("replacement")),
          prepended = prepend_scheme(spec) != "never"](Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      tokens[i] = mark.replace_all(tokens[i], i == 0 && prepended ? "" : " ");
    }
  };
}

}  // namespace

Decoder::Decoder(const Json& spec) {
  if (spec.is_null()) {
    steps_.emplace_back([](Tokens& tokens) {
      for (size_t i = 1; i < tokens.size(); ++i) tokens[i].insert(0, 1, ' ');
    });
  }
  for_each_step(spec, "decoders", [this](const Json& step, const std::string& type) {
    steps_.push_back(decoder_step(step, type));
  });
}

std::string Decoder::apply(Tokens tokens) const {
  for (const auto& step : steps_) step(tokens);
  fuse(tokens);
  return tokens[0];
}

}  // namespace weft::tokenizing
