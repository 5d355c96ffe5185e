#pragma once

#include <deque>
#include <string>

namespace weft {

/// The losses and gradient norms of the latest steps, against which a spike stands out.
class SpikeWindow {
 public:
  static constexpr size_t length = 128;
  /// With fewer steps than this, the deviation is too uncertain to judge by.
  static constexpr size_t least_steps = 64;

  /// Adds a step, and returns whether its loss or its norm lies more than `sigma` deviations above
  /// the mean of the steps before. A spike stays in the window, so that a lasting change, as of the
  /// data, soon stops counting as one.
  bool add(double loss, double norm, double sigma);

  /// The text holds the values exactly. Empty text is an empty window.
  std::string text() const;
  static SpikeWindow from_text(const std::string& text);

 private:
  std::deque<double> losses_;
  std::deque<double> norms_;
};

}  // namespace weft
