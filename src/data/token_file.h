// Files that hold a flat array of token ids: Megatron-LM's, llm.c's, NumPy's and weft's own cache.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "io/file.h"

namespace weft {

/// The values are Megatron-LM's dtype codes.
enum class TokenType : uint8_t { u8 = 1, i8, i16, i32, i64, f64, f32, u16 };

int64_t size_of(TokenType type);
/// Returns the type that Megatron-LM would write for this vocabulary.
TokenType token_type_for(int64_t vocabulary);
/// Returns the ids as a file stores them. `type` must be u16 or i32.
std::string pack_tokens(std::span<const int32_t> ids, TokenType type);

constexpr std::string_view megatron_magic{"MMIDIDX\0\0", 9};
constexpr int64_t megatron_header_bytes = 34;

struct TokenFile {
  std::filesystem::path path;
  std::string name;  ///< The name in messages. For a cache file it is that of the text.
  TokenType type = TokenType::u16;
  int64_t first_byte = 0;
  int64_t count = 0;

  /// Reads ids from position `first` on, and refuses one outside the vocabulary.
  void read(const File& file, int64_t first, std::span<int32_t> out, int64_t vocabulary) const;
};

/// These functions validate the file in a time that does not depend on its size.
TokenFile open_megatron(const std::filesystem::path& prefix);
/// If `bare_bytes` is given, a file without llm.c's header is read as raw ids of that size.
TokenFile open_llm_c(const std::filesystem::path& path, std::optional<int> bare_bytes);
/// Reads an array of any shape as one stream. `bare_bytes` is for a file without NumPy's header.
TokenFile open_npy(const std::filesystem::path& path, std::optional<int> bare_bytes);
TokenFile open_bare(const File& file, int bytes);

/// `according_to` names the part of the file that gave the expected size.
void require_size(const File& file, int64_t expected, const char* according_to);

[[noreturn]] void refuse_token(const std::string& place, const std::string& id, int64_t vocabulary);

}  // namespace weft
