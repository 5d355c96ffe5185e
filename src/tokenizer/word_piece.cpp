#include <algorithm>

#include "io/utf8.h"
#include "tokenizer/spec.h"
#include "tokenizer/word_model.h"

namespace weft::tokenizing {
namespace {

/// Greedily takes the longest matching token. A word that cannot be spelt becomes one unknown
/// token.
class WordPiece : public WordModel {
 public:
  WordPiece(const Json& spec, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        prefix_(value_or<std::string>(spec, "continuing_subword_prefix", "##")),
        max_characters_(value_or<int64_t>(spec, "max_input_chars_per_word", 100)) {
    const auto unknown = value_or<std::string>(spec, "unk_token", "[UNK]");
    const auto id = find_token(vocabulary, unknown);
    if (!id) refuse("the unk_token {} is not in the vocabulary", unknown);
    unknown_ = *id;
    for (const auto& [token, token_id] : vocabulary) longest_ = std::max(longest_, token.size());
  }

  void encode(std::string_view word, std::vector<int32_t>& ids) const override {
    const size_t ids_before = ids.size();
    const auto characters =
        std::ssize(word) - std::count_if(word.begin(), word.end(), is_continuation);
    if (characters <= max_characters_ && spell(word, ids)) return;
    ids.resize(ids_before);
    ids.push_back(unknown_);
  }

 private:
  bool spell(std::string_view word, std::vector<int32_t>& ids) const {
    std::string candidate;
    for (size_t prefix_size = 0; !word.empty(); prefix_size = prefix_.size()) {
      candidate.assign(prefix_, 0, prefix_size).append(word.substr(0, longest_));
      std::optional<int32_t> id;
      while (!(id = find_token(vocabulary_, candidate))) {
        candidate.resize(character_start(candidate, candidate.size() - 1));
        if (candidate.size() <= prefix_size) return false;
      }
      ids.push_back(*id);
      word.remove_prefix(candidate.size() - prefix_size);
    }
    return true;
  }

  const Vocabulary& vocabulary_;
  std::string prefix_;
  int64_t max_characters_;
  size_t longest_ = 1;
  int32_t unknown_ = 0;
};

}  // namespace

std::unique_ptr<WordModel> make_word_piece(const Json& spec, const Vocabulary& vocabulary) {
  return std::make_unique<WordPiece>(spec, vocabulary);
}

}  // namespace weft::tokenizing
