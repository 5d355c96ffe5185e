#include "io/hash.h"

#include <xxhash.h>

#include <algorithm>
#include <memory>

namespace weft {

int64_t hash_bytes(std::string_view bytes) {
  return static_cast<int64_t>(XXH3_64bits(bytes.data(), bytes.size()));
}

int64_t hash_range(const File& file, int64_t offset, int64_t bytes) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(),
                                                                       XXH3_freeState);
  if (XXH3_64bits_reset(state.get()) != XXH_OK) throw std::bad_alloc();
  std::string block(std::min<int64_t>(bytes, 1 << 20), '\0');
  for (int64_t done = 0; done < bytes; done += std::ssize(block)) {
    block.resize(std::min(std::ssize(block), bytes - done));
    file.read_at(offset + done, block.data(), std::ssize(block));
    XXH3_64bits_update(state.get(), block.data(), block.size());
  }
  return static_cast<int64_t>(XXH3_64bits_digest(state.get()));
}

void add_sample_of(const File& file, int64_t whole_up_to, Digest& digest) {
  constexpr int64_t blocks = 16;
  constexpr int64_t block_bytes = 4096;
  digest.add(file.size());
  const bool whole = file.size() <= std::max(whole_up_to, blocks * block_bytes);
  std::string block(whole ? file.size() : block_bytes, '\0');
  for (int64_t i = 0; i < (whole ? 1 : blocks); ++i) {
    file.read_at((file.size() - std::ssize(block)) * i / (blocks - 1), block.data(),
                 std::ssize(block));
    digest.add_bytes(block);
  }
}

}  // namespace weft
