// labelled_samples TOKENIZER ROWS LENGTH CACHE: prints the ids and token types that a classifier
// gets for each row, as lines of JSON, for the Python tests to compare with the library's.
#include <fmt/ranges.h>

#include <limits>
#include <span>

#include "data/prepare.h"
#include "data/validation_set.h"

namespace weft {
namespace {

void print_samples(const DataOptions& options) {
  prepare_data(options, {.train = false});
  const ValidationSet rows(options);
  for (int64_t row = 0; row < rows.count(); ++row) {
    const Batch sample = rows.read(row, 1);
    fmt::print("[[{}], [{}]]\n", fmt::join(std::span(sample.tokens).first(sample.lengths[0]), ","),
               fmt::join(std::span(sample.token_types).first(sample.lengths[0]), ","));
  }
}

}  // namespace
}  // namespace weft

int main(int argc, char** argv) {
  try {
    if (argc != 5) weft::refuse("usage: labelled_samples TOKENIZER ROWS LENGTH CACHE");
    weft::print_samples({.valid = {argv[2]},
                         .tokenizer = argv[1],
                         .sequence_length = std::stoll(argv[3]),
                         .cache_folder = argv[4],
                         .vocabulary = std::numeric_limits<int32_t>::max(),
                         .task = weft::ModelTask::classify,
                         .class_names = {"no", "yes"}});
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    return 1;
  }
}
