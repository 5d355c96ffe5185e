#include "engine/pair_margins.h"

#include <array>
#include <cmath>

#include "io/hash.h"

namespace weft {

int64_t pair_key(const Batch& batch, int64_t sample) {
  const auto hash_of = [&](const std::vector<int32_t>& ids) {
    return hash_bytes(bytes_of(ids.data() + sample * batch.length, batch.lengths[sample]));
  };
  const std::array<int64_t, 3> parts{hash_of(batch.tokens), hash_of(batch.labels),
                                     batch.breaks[sample].at(0)};
  return combine_block_hashes(parts);
}

PairMargins::PairMargins(Stream& compute, float beta, int64_t most_pairs)
    : compute_(compute),
      objective_(beta),
      margins_(compute.allocate(DType::fp32, 2, most_pairs)),
      staged_(compute.device().arena(Space::host).allocate(DType::fp32, 2, most_pairs)) {}

void PairMargins::upload(const Batch& batch, std::span<MicroBatch> micro_batches) {
  pairs_ = batch.has_pairs ? batch.samples : 0;
  if (!batch.has_pairs) return;
  for (int64_t sample = 0; sample < pairs_ && !compute_.device().dry(); ++sample) {
    const auto found = references_.by_key.find(pair_key(batch, sample));
    const bool is_known = found != references_.by_key.end();
    expect(is_known || !references_.is_complete, "a reference score for every pair");
    staged_.as<float>()[sample] = !batch.has_label(sample) ? NAN : is_known ? found->second : 0;
  }
  compute_.transfer(staged_.row_range(0, 1), margins_.row_range(0, 1));
  const std::vector<int64_t>& starts = batch.deal.starts;
  for (size_t index = 0; index < micro_batches.size(); ++index) {
    const Tensor own = margins_.col_range(starts[index], starts[index + 1] - starts[index]);
    micro_batches[index].objective = &objective_;
    micro_batches[index].references = own.row_range(0, 1);
    micro_batches[index].margins = own.row_range(1, 1);
  }
}

void PairMargins::start_download() {
  compute_.transfer(margins_.row_range(1, 1), staged_.row_range(1, 1));
}

std::vector<float> PairMargins::downloaded() const {
  const auto* first = staged_.row_range(1, 1).as<float>();
  return {first, first + pairs_};
}

}  // namespace weft
