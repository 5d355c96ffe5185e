#include "train/output/metrics.h"

#include <fstream>
#include <utility>

#include "io/atomic_file.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

/// 0 for a line that is torn.
int64_t step_of(const std::string& text) {
  const MetricsLine line = MetricsLine::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto step = line.find("step");
  return step != line.end() && step->is_number_integer() ? step->get<int64_t>() : 0;
}

/// Returns `path`.
fs::path keep_steps_up_to(const fs::path& path, int64_t last_step) {
  if (!fs::exists(path)) return path;
  std::ifstream old(path);
  AtomicFile kept(path);
  int64_t previous = 0;
  for (std::string line; std::getline(old, line);) {
    const int64_t step = step_of(line);
    if (step <= previous || step > last_step) continue;
    kept.append(line + '\n');
    previous = step;
  }
  if (!old.eof()) fail("cannot read {}", path.string());
  kept.publish();
  return path;
}

}  // namespace

Scalars scalars_of(const MetricsLine& line) {
  const bool skipped = line.contains("skipped") && line["skipped"] == true;
  Scalars scalars;
  for (const auto& [name, value] : line.items()) {
    // A step with nothing to score is skipped, and its line has zeros that no curve should show.
    if (skipped && value == 0 && (name == "loss" || name == "grad_norm")) continue;
    if (name != "step" && value.is_number()) scalars.emplace_back(name, value.get<double>());
  }
  return scalars;
}

MetricsLog::MetricsLog(const fs::path& run_dir, int64_t steps_done)
    : lines_(keep_steps_up_to(run_dir / metrics_file_name, steps_done), File::Mode::append),
      events_(run_dir, steps_done + 1),
      resumed_(steps_done > 0) {}

void MetricsLog::append(MetricsLine line) {
  if (std::exchange(resumed_, false)) line["resumed"] = true;
  lines_.append(line.dump() + '\n');
  events_.append(line["step"], scalars_of(line));
}

}  // namespace weft
