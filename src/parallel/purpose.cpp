#include "parallel/purpose.h"

#include <fmt/format.h>

namespace weft {

Purposes::Purposes(const Mesh& mesh)
    : tensor_(mesh.tensor_group()),
      context_(mesh.context_group()),
      pipeline_(mesh.pipeline_group()),
      dispatch_(mesh.dispatch_group()) {}

Purpose Purposes::of(const Group& group, Stream::Role role, Operation operation,
                     std::string_view region) const {
  if (role == Stream::Role::state) return Purpose::state;
  if (group == pipeline_) return Purpose::pipeline;
  // The dispatch group may have the same ranks as the tensor group or the context group.
  const bool may_dispatch = group == dispatch_ && !region.starts_with("attention");
  if (group == tensor_ && !(may_dispatch && operation == Operation::exchange)) {
    return Purpose::tensor;
  }
  return group == context_ && !may_dispatch ? Purpose::context : Purpose::experts;
}

Purpose Purposes::of(const Errand& errand) const {
  if (errand.source == nullptr) return Purpose::offload;
  return of(static_cast<const Communicator*>(errand.source)->group(), errand.role,
            static_cast<Operation>(errand.detail), errand.region);
}

std::string describe_waiting(const ByPurpose<double>& seconds, double step_seconds) {
  std::string text;
  for (const Purpose purpose : all_purposes) {
    const double percent = 100 * seconds[purpose] / step_seconds;
    if (percent < 0.05) continue;
    text += fmt::format("{}{} {:.1f}%", text.empty() ? "" : ", ", name_of(purpose), percent);
  }
  return text.empty() ? "nothing" : text;
}

}  // namespace weft
