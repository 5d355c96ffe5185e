#pragma once

#include <functional>
#include <map>
#include <string>

#include "kernels/profile.h"

namespace weft {

/// Collects the table that run.profile prints. A job's first steps tune their GEMMs, so they are
/// left out if any other step follows.
class StepProfile {
 public:
  using Totals = std::map<std::pair<std::string, std::string>, ProfileEntry>;

  explicit StepProfile(Profile& kernels) : kernels_(kernels) {}

  void begin_step();
  void end_step(double seconds);
  /// Runs work that is not part of a step, such as validation, without profiling it.
  void leave_out(const std::function<void()>& work);

  /// Returns the mean time per step of each kernel, both by phase and in total.
  std::string take_table(int rank = 0);

 private:
  void keep_entries();

  Profile& kernels_;
  Totals by_region_;
  Totals by_kernel_;
  int64_t steps_begun_ = 0;
  int64_t steps_ = 0;
  double seconds_ = 0;
};

}  // namespace weft
