#include "optim/spike_window.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>
#include <sstream>

namespace weft {
namespace {

bool stands_out(double value, const std::deque<double>& earlier, double sigma) {
  const auto count = static_cast<double>(earlier.size());
  const double mean = std::accumulate(earlier.begin(), earlier.end(), 0.0) / count;
  double squares = 0;
  for (const double other : earlier) squares += (other - mean) * (other - mean);
  return value > mean + sigma * std::sqrt(squares / (count - 1));
}

}  // namespace

bool SpikeWindow::add(double loss, double norm, double sigma) {
  const bool is_spike = losses_.size() >= least_steps &&
                        (stands_out(loss, losses_, sigma) || stands_out(norm, norms_, sigma));
  losses_.push_back(loss);
  norms_.push_back(norm);
  if (losses_.size() > length) {
    losses_.pop_front();
    norms_.pop_front();
  }
  return is_spike;
}

std::string SpikeWindow::text() const {
  std::string text;
  for (size_t index = 0; index < losses_.size(); ++index) {
    text += fmt::format("{} {}\n", losses_[index], norms_[index]);
  }
  return text;
}

SpikeWindow SpikeWindow::from_text(const std::string& text) {
  SpikeWindow window;
  std::istringstream lines(text);
  for (double loss = 0, norm = 0; lines >> loss >> norm;) window.add(loss, norm, 0);
  return window;
}

}  // namespace weft
