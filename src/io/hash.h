// Hashes that tell whether content has changed. They do not resist a deliberate collision.
#pragma once

#include <map>
#include <span>
#include <string_view>

#include "base/hash.h"
#include "io/file.h"

namespace weft {

/// The 64-bit XXH3 of `bytes`, which runs at the speed of memory.
int64_t hash_bytes(std::string_view bytes);

/// A file is hashed in blocks of 16 MiB, so that any number of ranks can share the work and get the
/// same result. Checkpoints store these hashes, so their definition must never change.
int64_t count_hashed_blocks(int64_t file_bytes);
int64_t hash_block(const File& file, int64_t block);
int64_t combine_block_hashes(std::span<const int64_t> hashes);

/// The hashes of some files, by their paths.
using FileHashes = std::map<std::string, int64_t>;

/// Returns the hash of a whole file, which it reads unless `known` has it.
int64_t hash_file(const std::filesystem::path& path, const FileHashes& known = {});

}  // namespace weft
