#include "engine/saved_state.h"

#include <algorithm>

#include "architecture/inventory.h"
#include "checkpoint/state.h"
#include "memory/fillers.h"

namespace weft {
namespace {

struct SavedField {
  Field field;
  const char* prefix;
};

std::vector<SavedField> saved_fields(const EngineOptions& options) {
  std::vector<SavedField> fields{{Field::master, weights_prefix}};
  if (options.moments == 1) fields.push_back({Field::first_moment, momentum_prefix});
  if (options.moments == 2) {
    fields.push_back({Field::first_moment, exp_avg_prefix});
    fields.push_back({Field::second_moment, exp_avg_sq_prefix});
  }
  return fields;
}

bool has_prefix(const TensorSource& source, const char* prefix) {
  return std::ranges::any_of(
      source.tensors(), [&](const NamedTensor& tensor) { return tensor.name.starts_with(prefix); });
}

}  // namespace

std::vector<NamedTensor> checkpoint_tensors(const EngineOptions& options) {
  std::vector<NamedTensor> tensors;
  for (const auto& [field, prefix] : saved_fields(options)) {
    for (const NamedTensor& tensor : named_tensors(options.config)) {
      tensors.push_back({prefix + tensor.name, tensor.shape});
    }
  }
  return tensors;
}

int64_t checkpoint_bytes(const EngineOptions& options) {
  return parameter_count(options.config) * std::ssize(saved_fields(options)) * size_of(DType::fp32);
}

std::vector<Segment> checkpoint_segments(Engine& engine) {
  std::vector<Segment> segments;
  for (const auto& [field, prefix] : saved_fields(engine.options())) {
    for (Segment& segment : engine.store().owned_segments(field)) {
      segment.tensor.name.insert(0, prefix);
      segments.push_back(std::move(segment));
    }
  }
  return segments;
}

bool restore_moments(Engine& engine, TensorSource* checkpoint) {
  bool restored = checkpoint != nullptr;
  for (const auto& [field, prefix] : saved_fields(engine.options())) {
    if (field == Field::master) continue;
    restored = restored && has_prefix(*checkpoint, prefix);
    engine.store().fill(field, restored
                                   ? source_filler(engine.device().compute(), *checkpoint, prefix)
                                   : SegmentFiller());
  }
  return restored;
}

}  // namespace weft
