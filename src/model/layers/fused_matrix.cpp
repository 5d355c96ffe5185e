#include "model/layers/fused_matrix.h"

#include <set>

#include "architecture/tuning.h"
#include "model/layers/shards.h"

namespace weft {

FusedMatrix::FusedMatrix(const ParameterSpec& spec)
    : spec_(transposed_if(spec.transposed, spec)), transposed_(spec.transposed) {
  if (spec.replication.of_experts) {
    std::set<std::string> experts;
    for (const ParameterPart& part : spec.parts) {
      experts.insert(parent_of(parent_of(part.tensor.name)));
    }
    experts_ = std::ssize(experts);
  }
  const int64_t height = spec_.rows / experts_;
  for (const ParameterPart& part : spec_.parts) {
    if (part.row >= height) break;
    if (!outputs_.empty() && outputs_.back().tensor == part.tensor.name) continue;
    if (!outputs_.empty()) outputs_.back().count = part.row - outputs_.back().first;
    outputs_.push_back({part.tensor.name, part.row, height - part.row});
  }
}

bool FusedMatrix::shards_inputs() const {
  const ParameterPart& part = spec_.parts.front();
  return part.box.cols < (transposed_ ? part.tensor.rows() : part.tensor.cols());
}

ParameterSpec FusedMatrix::select(int64_t first, int64_t count) const {
  const int64_t height = spec_.rows / experts_;
  ParameterSpec selected = spec_;
  selected.rows = experts_ * count;
  selected.parts.clear();
  for (const ParameterPart& part : spec_.parts) {
    const int64_t row = part.row % height - first;
    if (row < 0 || row >= count) continue;
    selected.parts.emplace_back(part).row = part.row / height * count + row;
  }
  return selected;
}

}  // namespace weft
