#include "train/output/metrics.h"

#include <algorithm>
#include <optional>

#include "io/atomic_file.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

/// Returns a line's step, or 0 if the line is damaged.
int64_t step_of(std::string_view text) {
  const MetricsLine line = MetricsLine::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto step = line.find("step");
  return step != line.end() && step->is_number_integer() ? step->get<int64_t>() : 0;
}

/// Keeps a longest increasing subsequence of the positive steps, and sets the others to 0.
std::vector<int64_t> rising_steps(const std::vector<int64_t>& steps) {
  // ends[n] is the line with the lowest step that ends an increasing sequence of n + 1 lines.
  std::vector<int64_t> ends;
  std::vector<int64_t> before(steps.size());
  const auto step_at = [&](int64_t line) { return line < 0 ? 0 : steps[line]; };
  for (int64_t line = 0; line < std::ssize(steps); ++line) {
    if (steps[line] <= 0) continue;
    const auto end = std::ranges::lower_bound(ends, steps[line], {}, step_at);
    before[line] = end == ends.begin() ? -1 : end[-1];
    if (end == ends.end()) {
      ends.push_back(line);
    } else if (step_at(before[*end]) + 1 != steps[*end]) {
      // A line whose step directly follows its predecessor's is trusted, and is never replaced.
      *end = line;
    }
  }
  std::vector<int64_t> rising(steps.size());
  for (int64_t line = ends.empty() ? -1 : ends.back(); line >= 0; line = before[line]) {
    rising[line] = steps[line];
  }
  return rising;
}

/// Rewrites metrics.jsonl with one rename, and returns its path.
fs::path keep_steps_up_to(const fs::path& run_dir, int64_t last_step,
                          const MetricsLine& last_line) {
  fs::path path = run_dir / metrics_file_name;
  AtomicFile kept(path);
  std::string dropped;
  read_metrics(run_dir, [&](std::string_view text, int64_t step) {
    if (step == last_step && !last_line.is_null()) return;
    const std::string line = std::string(text) + (text.ends_with('\n') ? "" : "\n");
    step > 0 && step <= last_step ? kept.append(line) : void(dropped += line);
  });
  if (!last_line.is_null()) kept.append(last_line.dump() + '\n');
  if (!dropped.empty()) {
    File file(run_dir / dropped_metrics_file_name, File::Mode::append);
    file.append(dropped);
    file.sync();
  }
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
  if (const auto sources = line.find("valid"); sources != line.end() && sources->is_object()) {
    for (const auto& [source, means] : sources->items()) {
      if (!means.is_object()) continue;
      for (const auto& [name, value] : means.items()) {
        if (!value.is_number()) continue;
        scalars.emplace_back(fmt::format("{}{}{}{}", source_scalar_prefix, name,
                                         source.starts_with('/') ? "" : "/", source),
                             value.get<double>());
      }
    }
  }
  return scalars;
}

void read_metrics(const fs::path& run_dir,
                  const std::function<void(std::string_view text, int64_t step)>& visit) {
  if (!path_exists(run_dir / metrics_file_name)) return;
  const File file(run_dir / metrics_file_name);
  const std::string text = file.read_up_to(file.size());
  std::vector<std::string_view> lines;
  std::vector<int64_t> steps;
  for (std::string_view rest = text; !rest.empty(); rest.remove_prefix(lines.back().size())) {
    lines.push_back(rest.substr(0, std::min(rest.find('\n'), rest.size()) + 1));
    steps.push_back(step_of(lines.back()));
  }
  steps = rising_steps(steps);
  for (size_t line = 0; line < lines.size(); ++line) visit(lines[line], steps[line]);
}

MetricsLog::MetricsLog(const fs::path& run_dir, int64_t steps_done, const MetricsLine& last_line)
    : lines_(keep_steps_up_to(run_dir, steps_done, last_line), File::Mode::append),
      events_(run_dir, last_line.is_null() ? steps_done + 1 : steps_done) {
  if (!last_line.is_null()) events_.append(steps_done, scalars_of(last_line));
}

void MetricsLog::append(const MetricsLine& line) {
  lines_.append(line.dump() + '\n');
  events_.append(line["step"], scalars_of(line));
}

void MetricsLog::sync() {
  lines_.sync();
  events_.sync();
}

}  // namespace weft
