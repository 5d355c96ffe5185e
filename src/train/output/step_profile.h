#pragma once

#include <functional>
#include <string>

#include "kernels/profile.h"

namespace weft {

/// The table of run.profile. The first steps of a job choose their GEMMs, so it leaves them out if
/// any follow.
class StepProfile {
 public:
  explicit StepProfile(Profile& kernels) : kernels_(kernels) {}

  void begin_step();
  void end_step(double seconds);
  /// Does work that is no part of a step, such as validation.
  void leave_out(const std::function<void()>& work);

  /// Time for each kernel of each phase, and for each kind of kernel, as means over the steps.
  std::string take_table();

 private:
  void keep_entries();

  Profile& kernels_;
  std::vector<ProfileEntry> entries_;
  int64_t steps_begun_ = 0;
  int64_t steps_ = 0;
  double seconds_ = 0;
};

}  // namespace weft
