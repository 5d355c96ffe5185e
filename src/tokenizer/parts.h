// The components of a Tokenizer, in the order in which text passes through them.
#pragma once

#include "tokenizer/added_tokens.h"
#include "tokenizer/decoder.h"
#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/templates.h"
#include "tokenizer/tokenizer.h"
#include "tokenizer/word_model.h"

namespace weft {

struct Tokenizer::Parts {
  Parts(const TokenizerFiles& files, const std::string& origin);

  tokenizing::AddedTokens added_as_written;
  tokenizing::Normalizer normalizer;
  tokenizing::AddedTokens added_when_normalized;
  tokenizing::PreTokenizer pre_tokenizer;
  tokenizing::Vocabulary vocabulary;
  std::unique_ptr<tokenizing::WordModel> model;
  tokenizing::Templates templates;
  tokenizing::Decoder decoder;

  tokenizing::Vocabulary added;
  std::vector<std::string> spellings;  ///< Indexed by id, and empty for an id without a token.
  std::vector<int32_t> special_ids;
  std::string end_token;  ///< Empty if the files name none.
  std::string mask_token;
  std::string note;
  bool truncates_left = false;
  bool is_bytes = false;

 private:
  void read_model(const nlohmann::json& spec);
  void read_added_tokens(const nlohmann::json& list, bool split_special);
  void spell(int32_t id, std::string spelling);
};

}  // namespace weft
