#include "io/hash.h"

#include <xxhash.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace weft {
namespace {

constexpr int64_t hashed_block_bytes = int64_t{16} << 20;

}  // namespace

int64_t hash_bytes(std::string_view bytes) {
  return static_cast<int64_t>(XXH3_64bits(bytes.data(), bytes.size()));
}

int64_t count_hashed_blocks(int64_t file_bytes) {
  return divide_up(file_bytes, hashed_block_bytes);
}

int64_t hash_block(const File& file, int64_t block) {
  const int64_t end = std::min((block + 1) * hashed_block_bytes, file.size());
  std::string buffer(std::min<int64_t>(file.size(), 1 << 20), '\0');
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(),
                                                                       XXH3_freeState);
  XXH3_64bits_reset(state.get());
  for (int64_t at = block * hashed_block_bytes; at < end; at += std::ssize(buffer)) {
    buffer.resize(std::min(std::ssize(buffer), end - at));
    file.read_at(at, buffer.data(), std::ssize(buffer));
    XXH3_64bits_update(state.get(), buffer.data(), buffer.size());
  }
  return static_cast<int64_t>(XXH3_64bits_digest(state.get()));
}

int64_t combine_block_hashes(std::span<const int64_t> hashes) {
  return hash_bytes(bytes_of(hashes.data(), hashes.size()));
}

int64_t hash_file(const std::filesystem::path& path, const FileHashes& known) {
  if (const auto entry = known.find(path); entry != known.end()) return entry->second;
  const File file(path);
  std::vector<int64_t> hashes(count_hashed_blocks(file.size()));
  for (int64_t block = 0; block < std::ssize(hashes); ++block) {
    hashes[block] = hash_block(file, block);
  }
  return combine_block_hashes(hashes);
}

}  // namespace weft
