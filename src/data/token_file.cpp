#include "data/token_file.h"

#include <algorithm>
#include <array>
#include <vector>

namespace weft {
namespace {

template <class Visit>
auto with_type(TokenType type, const Visit& visit) {
  if (type == TokenType::u8) return visit(uint8_t{});
  if (type == TokenType::i8) return visit(int8_t{});
  if (type == TokenType::i16) return visit(int16_t{});
  if (type == TokenType::i32) return visit(int32_t{});
  if (type == TokenType::i64) return visit(int64_t{});
  if (type == TokenType::f64) return visit(double{});
  if (type == TokenType::f32) return visit(float{});
  return visit(uint16_t{});
}

struct MegatronIndex {
  TokenType type;
  int64_t sequences;
};

MegatronIndex read_header(const File& index) {
  const std::string name = index.path();
  const std::string magic = index.read_up_to(std::ssize(megatron_magic));
  if (magic.starts_with("TNTIDX")) {
    refuse("{} has Megatron's retired layout. Make it again with `weft tokenize`.", name);
  }
  if (!megatron_magic.starts_with(magic)) refuse("{} is not a Megatron index.", name);
  if (index.size() < megatron_header_bytes) refuse("{} is cut off. Copy it again.", name);
  if (const auto version = index.read_at<uint64_t>(9); version != 1) {
    refuse("{} has version {} of Megatron's layout, and weft reads version 1.", name, version);
  }
  const auto code = index.read_at<uint8_t>(17);
  if (code < 1 || code > 8) refuse("{} names the unknown token type {}.", name, code);

  const auto sequences = index.read_at<uint64_t>(18);
  const auto documents = index.read_at<uint64_t>(26);
  const auto size = static_cast<uint64_t>(index.size());
  const uint64_t expected = megatron_header_bytes + 12 * sequences + 8 * documents;
  if (sequences > size || documents > size || size < expected) {
    refuse("{} is cut off: {} bytes cannot hold its {} sequences. Copy it again.", name, size,
           sequences);
  }
  if (size > expected) {
    refuse("{} has {} bytes after its tables. It is multimodal, which weft lacks, or damaged.",
           name, size - expected);
  }
  return {static_cast<TokenType>(code), static_cast<int64_t>(sequences)};
}

/// Returns the offset in the .bin at which the last sequence ends. weft reads samples without the
/// index, so the sequences must be contiguous. To stay quick, it checks only the first and last.
int64_t indexed_bytes(const File& index, const MegatronIndex& header) {
  const int64_t count = std::min<int64_t>(header.sequences, 4096);
  std::vector<int32_t> lengths(count);
  std::vector<int64_t> offsets(count);
  int64_t end = 0;
  for (const int64_t first : {int64_t{0}, header.sequences - count}) {
    index.read_at(megatron_header_bytes + 4 * first, lengths.data(), 4 * count);
    index.read_at(megatron_header_bytes + 4 * header.sequences + 8 * first, offsets.data(),
                  8 * count);
    end = first == 0 ? 0 : std::clamp<int64_t>(offsets[0], 0, INT64_MAX / 2);
    for (int64_t i = 0; i < count; ++i) {
      if (lengths[i] < 0 || offsets[i] != end) {
        refuse("{} is damaged: sequence {} does not start where the one before it ends.",
               index.path().string(), first + i);
      }
      end += lengths[i] * size_of(header.type);
    }
  }
  return end;
}

/// Read as uint16, each uint32 id would pass for two valid ones, of which the second is tiny.
bool looks_like_uint32(const File& file) {
  std::vector<uint16_t> halves(std::min<int64_t>(file.size() / 2, 4096));
  file.read_at(0, halves.data(), 2 * std::ssize(halves));
  std::array<int, 2> highest{};
  for (size_t i = 0; i < halves.size(); ++i)
    highest[i % 2] = std::max<int>(highest[i % 2], halves[i]);
  return halves.size() >= 64 && highest[1] < 16 && highest[0] > 256 * highest[1];
}

}  // namespace

void require_size(const File& file, int64_t expected, const char* according_to) {
  if (file.size() == expected) return;
  refuse("{} is {}: it has {} bytes, and its {} says {}. Copy or make it again.",
         file.path().string(), file.size() < expected ? "cut off" : "too long", file.size(),
         according_to, expected);
}

TokenFile open_bare(const File& file, int bytes) {
  const std::string name = file.path();
  if (file.size() % bytes != 0) {
    refuse("{} has {} bytes, which are no whole number of uint{} ids. Check data.token-type.", name,
           file.size(), 8 * bytes);
  }
  if (bytes == 2 && looks_like_uint32(file)) {
    refuse("every second id of {} is 0 or nearly so. Set data.token-type to uint32.", name);
  }
  if (bytes == 2) return {name, name, TokenType::u16, 0, file.size() / 2};
  // Two uint16 ids read as one are outside the vocabulary, and that refusal must name the key.
  return {name, name + " (with data.token-type = uint32)", TokenType::i32, 0, file.size() / 4};
}

int64_t size_of(TokenType type) {
  return with_type(type, [](auto zero) -> int64_t { return sizeof zero; });
}

TokenType token_type_for(int64_t vocabulary) {
  return vocabulary < 65500 ? TokenType::u16 : TokenType::i32;
}

std::string pack_tokens(std::span<const int32_t> ids, TokenType type) {
  if (type == TokenType::i32) return std::string(bytes_of(ids.data(), ids.size()));
  const std::vector<uint16_t> small(ids.begin(), ids.end());
  return std::string(bytes_of(small.data(), small.size()));
}

void refuse_token(const std::string& place, const std::string& id, int64_t vocabulary) {
  refuse(
      "{}: token id {} is outside the model's vocabulary of {}. Use the model's own tokenizer for "
      "the data, or resize the embedding for added tokens with model.set=vocab_size=N.",
      place, id, vocabulary);
}

void TokenFile::read(const File& file, int64_t first, std::span<int32_t> out,
                     int64_t vocabulary) const {
  with_type(type, [&](auto zero) {
    std::vector<decltype(zero)> stored(out.size());
    file.read_at(first_byte + first * size_of(type), stored.data(),
                 std::ssize(out) * size_of(type));
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      const auto id = static_cast<double>(stored[i]);
      if (!(id >= 0 && id < static_cast<double>(vocabulary)) || id != static_cast<int32_t>(id)) {
        refuse_token(fmt::format("{}, position {}", name, first + i), fmt::format("{}", +stored[i]),
                     vocabulary);
      }
      out[i] = static_cast<int32_t>(id);
    }
  });
}

TokenFile open_megatron(const std::filesystem::path& prefix) {
  const File index(prefix.string() + ".idx");
  const MegatronIndex header = read_header(index);
  const File tokens(prefix.string() + ".bin");
  require_size(tokens, indexed_bytes(index, header), "index");
  return {tokens.path(), tokens.path(), header.type, 0, tokens.size() / size_of(header.type)};
}

TokenFile open_llm_c(const std::filesystem::path& path, std::optional<int> bare_bytes) {
  constexpr int64_t header_bytes = 1024;
  const File file(path);
  std::array<int32_t, 3> header{};
  if (file.size() >= int64_t{sizeof header}) file.read_at(0, header.data(), sizeof header);
  const auto [magic, version, count] = header;
  if (magic == 20240522) refuse("{} is an llm.c evaluation file, not tokens.", path.string());
  if (magic != 20240520 && magic != 20240801) {
    if (bare_bytes) return open_bare(file, *bare_bytes);
    refuse(
        "{} has no llm.c header, and there is no Megatron index {} beside it. If it holds nothing "
        "but token ids, as nanoGPT's files do, set data.token-type to uint16 or uint32.",
        path.string(), path.stem().string() + ".idx");
  }
  const bool small = magic == 20240520;
  if (version != (small ? 1 : 7)) {
    refuse("{} has the unknown version {} of llm.c's layout.", path.string(), version);
  }
  const TokenType type = small ? TokenType::u16 : TokenType::i32;
  require_size(file, header_bytes + count * size_of(type), "header");
  if (count < 0) refuse("{} is damaged: it claims {} tokens.", path.string(), count);
  return {path, path, type, header_bytes, count};
}

}  // namespace weft
