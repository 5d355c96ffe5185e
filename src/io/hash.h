// Hashes that tell whether content has changed. They do not resist a deliberate collision.
#pragma once

#include <string_view>

#include "base/hash.h"
#include "io/file.h"

namespace weft {

/// The 64-bit XXH3 of `bytes`, which runs at the speed of memory.
int64_t hash_bytes(std::string_view bytes);
/// What hash_bytes gives for that range of the file, computed in constant memory.
int64_t hash_range(const File& file, int64_t offset, int64_t bytes);

/// Adds the file's size and content to the digest. Of a file larger than `whole_up_to` bytes, it
/// adds only 16 evenly spaced blocks.
void add_sample_of(const File& file, int64_t whole_up_to, Digest& digest);

}  // namespace weft
