// What traffic is for, by which plans count bytes and runs split their waiting.
#pragma once

#include <array>
#include <string_view>

#include "kernels/lap_clock.h"
#include "parallel/communicator.h"

namespace weft {

/// Offload is the traffic between a device and its host.
enum class Purpose { tensor, context, experts, pipeline, state, offload, count };

constexpr Purpose all_purposes[] = {Purpose::tensor,   Purpose::context, Purpose::experts,
                                    Purpose::pipeline, Purpose::state,   Purpose::offload};

constexpr std::string_view name_of(Purpose purpose) {
  constexpr std::string_view names[] = {"tensor",   "context", "experts",
                                        "pipeline", "data",    "offload"};
  return names[static_cast<int>(purpose)];
}

template <class Value>
struct ByPurpose {
  std::array<Value, static_cast<int>(Purpose::count)> values{};

  Value& operator[](Purpose purpose) { return values[static_cast<int>(purpose)]; }
  const Value& operator[](Purpose purpose) const { return values[static_cast<int>(purpose)]; }
};

/// Tells the purpose of one rank's calls from their group, their stream and their Region.
class Purposes {
 public:
  explicit Purposes(const Mesh& mesh);

  Purpose of(const Group& group, Stream::Role role, Operation operation,
             std::string_view region) const;
  Purpose of(const Errand& errand) const;

 private:
  Group tensor_;
  Group context_;
  Group pipeline_;
  Group dispatch_;
};

/// Lists the shares of a step that reach 0.05%, as in "tensor 3.1%, data 0.4%", or says "nothing".
std::string describe_waiting(const ByPurpose<double>& seconds, double step_seconds);

}  // namespace weft
