// Files that hold a run of token ids: Megatron's, llm.c's and the cache's.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "io/file.h"

namespace weft {

/// With Megatron's codes.
enum class TokenType : uint8_t { u8 = 1, i8, i16, i32, i64, f64, f32, u16 };

int64_t size_of(TokenType type);
/// What Megatron would write for this vocabulary.
TokenType token_type_for(int64_t vocabulary);
/// `type` is u16 or i32.
std::string pack_tokens(std::span<const int32_t> ids, TokenType type);

constexpr std::string_view megatron_magic{"MMIDIDX\0\0", 9};
constexpr int64_t megatron_header_bytes = 34;

struct TokenFile {
  std::filesystem::path path;
  std::string name;  ///< For messages: of a cache, the text that it came from.
  TokenType type = TokenType::u16;
  int64_t first_byte = 0;
  int64_t count = 0;

  /// Reads ids from position `first` on, and refuses one outside the vocabulary.
  void read(const File& file, int64_t first, std::span<int32_t> out, int64_t vocabulary) const;
};

/// Both take the same time for any size of file.
TokenFile open_megatron(const std::filesystem::path& prefix);
/// A file without llm.c's header holds nothing but ids of `bare_bytes` each, if that is given.
TokenFile open_llm_c(const std::filesystem::path& path, std::optional<int> bare_bytes);

[[noreturn]] void refuse_token(const std::string& place, const std::string& id, int64_t vocabulary);

}  // namespace weft
