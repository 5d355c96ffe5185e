#pragma once

#include <optional>
#include <set>

#include "engine/engine.h"
#include "parallel/world.h"

namespace weft {

/// The earliest pass of a unit whose output is not finite. All forward passes count as earlier than
/// all backward passes.
struct FirstBreak {
  int64_t place = 0;  ///< See place_in_model().
  bool backward = false;
  std::set<int64_t> samples;  ///< The indices in the global batch of those that break there.
};

/// While this lives, it checks the output of every unit. It waits for the device each time, so it
/// serves only to explain a step that has failed.
class FiniteWatch {
 public:
  explicit FiniteWatch(Engine& engine);
  FiniteWatch(const FiniteWatch&) = delete;
  FiniteWatch& operator=(const FiniteWatch&) = delete;
  ~FiniteWatch();

  /// Collective. Returns what all ranks together have seen.
  std::optional<FirstBreak> first_break(World& world) const;

 private:
  void check(const UnitParameters& unit, bool backward, const MicroBatch& batch,
             const Tensor& rows);

  Engine& engine_;
  int64_t places_;
  /// Forward passes are numbered by their place, and backward passes from the head down after them.
  int64_t earliest_pass_;
  std::set<int64_t> samples_;
};

}  // namespace weft
