#pragma once

#include <string>
#include <vector>

#include "tests/support/catch.h"
#include "tests/support/refusal.h"
#include "tests/support/temporary_folder.h"
#include "tokenizer/files.h"

namespace weft::testing {

using Ids = std::vector<int32_t>;

/// Like Llama 2's: "ab" is 4 7 after BOS 1, and " b" merges into 9.
inline TokenizerFiles tiny_llama() {
  return {{"tokenizer_config.json", R"({"eos_token": "</s>", "pad_token": "</s>"})"},
          {"tokenizer.json", R"({
    "added_tokens": [{"content": "<s>", "special": true}, {"content": "</s>", "special": true}],
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
      "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}},
                 {"Sequence": {"id": "A", "type_id": 0}}],
      "pair": [{"SpecialToken": {"id": "<s>", "type_id": 0}},
               {"Sequence": {"id": "A", "type_id": 0}},
               {"SpecialToken": {"id": "<s>", "type_id": 1}},
               {"Sequence": {"id": "B", "type_id": 1}}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": true,
      "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "▁a": 4, "<0xC3>": 5, "a": 6, "b": 7,
                "<0xA9>": 8, "▁b": 9},
      "merges": ["▁ a", "▁ b"]}})"}};
}

/// [CLS] is 2, [SEP] 3, [MASK] 4, and the words a to d are 5 to 8.
inline TokenizerFiles tiny_bert() {
  return {{"tokenizer.json", R"({
    "added_tokens": [{"content": "[CLS]", "special": true}, {"content": "[SEP]", "special": true},
                     {"content": "[MASK]", "special": true}],
    "normalizer": {"type": "BertNormalizer"},
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    "decoder": {"type": "WordPiece"},
    "model": {"type": "WordPiece", "vocab": {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3,
      "[MASK]": 4, "a": 5, "b": 6, "c": 7, "d": 8, "##b": 9, ".": 10}}})"}};
}

}  // namespace weft::testing
