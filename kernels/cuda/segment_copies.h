// Copies between a pack and the padded samples of a SegmentBatch.
#pragma once

#include <cstdint>

namespace weft::cuda {

struct SegmentCopies {
  /// The kernel's parameters hold the places of this many segments.
  static constexpr int most_segments = 256;
  static constexpr int most_matrices = 5;

  /// Sizes are in units of 16 bytes. The padded matrix is contiguous.
  struct Matrix {
    void* packed;
    void* padded;
    int stride;
    int width;
  };

  /// A copy to the padded samples also zeroes their padding, and writes `lengths`.
  bool to_padded;
  int samples;
  int length;
  int heads;
  int pack_length;
  int matrix_count;
  Matrix matrices[most_matrices];
  float* packed_log_sums;  ///< If this is null, the log-sum-exps are not copied.
  float* padded_log_sums;
  int* lengths;
  int segment_starts[most_segments];
  int segment_lengths[most_segments];
};

void copy_segments(const SegmentCopies& copies, void* stream);

}  // namespace weft::cuda
