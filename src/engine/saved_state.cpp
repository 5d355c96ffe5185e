#include "engine/saved_state.h"

#include <algorithm>
#include <set>

#include "architecture/inventory.h"
#include "checkpoint/state.h"
#include "memory/fillers.h"

namespace weft {
namespace {

std::string checkpoint_prefix(std::string_view field) {
  return field == Field::master ? weights_prefix : fmt::format("{}{}/", optimizer_prefix, field);
}

/// Returns the master weights' field, followed by every state that an update rule declares.
std::vector<std::string> saved_fields(const UpdateRules& rules) {
  std::vector<std::string> fields{std::string(Field::master)};
  for (const auto& rule : {rules.hidden_matrix, rules.embedding, rules.vector}) {
    if (!rule) continue;
    for (const StateSpec& state : rule->state) {
      if (std::ranges::count(fields, state.name) == 0) fields.push_back(state.name);
    }
  }
  return fields;
}

}  // namespace

std::vector<NamedTensor> checkpoint_tensors(const EngineOptions& options) {
  const std::vector<TensorSpec> specs = tensor_specs(options.config);
  std::vector<NamedTensor> tensors;
  for (const std::string& field : saved_fields(options.rules)) {
    const std::string prefix = checkpoint_prefix(field);
    for (const TensorSpec& spec : specs) {
      if (spec.frozen) continue;
      const UpdateRule* rule = options.rules.of(spec.role, spec.frozen);
      if (field == Field::master ||
          (rule != nullptr && std::ranges::count(rule->state, field, &StateSpec::name) > 0)) {
        tensors.push_back({prefix + spec.tensor.name, spec.tensor.shape});
      }
    }
  }
  return tensors;
}

int64_t checkpoint_bytes(const EngineOptions& options) {
  return total_size(checkpoint_tensors(options)) * size_of(DType::fp32);
}

std::vector<Segment> checkpoint_segments(Engine& engine) {
  std::vector<Segment> segments;
  for (const std::string& field : saved_fields(engine.options().rules)) {
    const std::string prefix = checkpoint_prefix(field);
    for (Segment& segment : engine.store().owned_segments(field)) {
      if (engine.options().config.frozen.contains(segment.tensor.name)) continue;
      segment.tensor.name.insert(0, prefix);
      segments.push_back(std::move(segment));
    }
  }
  return segments;
}

bool restore_moments(Engine& engine, TensorSource* checkpoint) {
  bool restores = checkpoint != nullptr;
  if (restores) {
    std::set<std::string> stored;
    for (NamedTensor& tensor : checkpoint->tensors()) stored.insert(std::move(tensor.name));
    restores = std::ranges::all_of(checkpoint_tensors(engine.options()), [&](const auto& tensor) {
      return stored.contains(tensor.name);
    });
  }
  Stream& stream = engine.device().compute();
  for (const std::string& field : saved_fields(engine.options().rules)) {
    if (field == Field::master) continue;
    engine.store().fill(field, restores
                                   ? source_filler(stream, *checkpoint, checkpoint_prefix(field))
                                   : SegmentFiller());
  }
  return restores;
}

}  // namespace weft
