#pragma once

#include <numeric>

#include "data/megatron_writer.h"
#include "data/prepare.h"
#include "data/training_stream.h"
#include "data/validation_set.h"
#include "tests/data/support.h"

namespace weft::testing {

inline Ids counting(int32_t first, int32_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

/// A folder of data files, and options that start with samples of 4 tokens, in order.
struct Corpus {
  TemporaryFolder folder;
  DataOptions options{.sequence_length = 4,
                      .shuffle = false,
                      .cache_folder = folder.path() / "run" / "cache",
                      .vocabulary = 100000};

  std::string path(const std::string& name) const { return folder.path() / name; }

  std::string megatron(const std::string& name, const Ids& ids,
                       TokenType type = TokenType::i32) const {
    MegatronWriter writer(path(name), type);
    writer.append(ids);
    writer.end_document();
    writer.publish();
    return path(name);
  }

  /// Reads all samples of these entries, given as data.valid.
  Batch read_all(const std::vector<std::string>& entries) {
    options.valid = entries;
    prepare_data(options);
    const ValidationSet set(options);
    return set.read(0, set.count());
  }

  std::string refusal_to_read(const std::string& entry) {
    return refusal_of([&] { read_all({entry}); });
  }
};

}  // namespace weft::testing
