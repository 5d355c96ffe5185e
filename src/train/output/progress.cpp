#include "train/output/progress.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/clock.h"
#include "base/units.h"
#include "io/log.h"

namespace weft {
namespace {

constexpr std::string_view clear_line = "\r\x1b[K";

int columns_of(int descriptor) {
  winsize size{};
  return ioctl(descriptor, TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

/// Returns the width of the launcher's terminal. mpirun gives each rank a pseudo-terminal without a
/// size, even when its own output goes to a file.
int columns_of_launcher() {
  std::error_code error;
  const std::string output =
      std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", getppid()), error);
  if (!output.starts_with("/dev/pts/") && !output.starts_with("/dev/tty")) return 0;
  const int descriptor = open(output.c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return 0;
  const int columns = columns_of(descriptor);
  close(descriptor);
  return columns;
}

/// Returns the width of the terminal that shows `out`, or 0 if `out` is a log.
int terminal_columns(std::FILE* out) {
  const char* kind = std::getenv("TERM");
  if (out == nullptr || kind == nullptr || std::string_view(kind) == "dumb") return 0;
  if (isatty(fileno(out)) == 0) return 0;
  const int columns = columns_of(fileno(out));
  return columns > 0 ? columns : columns_of_launcher();
}

/// Errors are ignored, since a log that cannot be written must not cost any training.
void show(std::FILE* out, std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), out);
  std::fflush(out);
}

}  // namespace

std::string describe_validation(const MetricsLine& line) {
  constexpr std::string_view prefix = "valid_";
  std::string text;
  for (const auto& [name, value] : scalars_of(line)) {
    if (!name.starts_with(prefix)) continue;
    text += fmt::format("  {} {:.4f}",
                        name == "valid_loss" ? "valid loss" : name.substr(prefix.size()), value);
  }
  return text;
}

Progress::Progress(int64_t steps_done, int64_t last_step, std::FILE* out)
    : out_(out),
      terminal_(terminal_columns(out) > 0),
      first_step_(steps_done + 1),
      last_step_(last_step) {}

Progress::~Progress() {
  if (!bar_.empty()) show(out_, "\n");
}

void Progress::step(const MetricsLine& line) {
  if (out_ == nullptr) return;
  const int64_t step = line["step"];
  if (step == first_step_) first_step_end_ = Clock::now();
  const bool stays = step == first_step_ || line.contains("valid_loss");
  // A log gets a line a second at first, and one a minute once the run has settled.
  const double pause = terminal_ ? 0.1 : std::clamp(seconds_since(start_) / 10, 1.0, 60.0);
  if (!stays && step != last_step_ && seconds_since(last_shown_) < pause) return;
  last_shown_ = Clock::now();

  const std::string text = figures(line);
  if (terminal_) draw_bar(step, text);
  if (terminal_ && !stays) return;
  note(text + describe_validation(line));
}

void Progress::note(std::string_view text) {
  if (out_ == nullptr) return;
  show(out_, fmt::format("{}{}\n{}", bar_.empty() ? "" : clear_line, escaped(text), bar_));
}

std::string Progress::figures(const MetricsLine& line) const {
  const int64_t step = line["step"];
  std::string text = fmt::format(
      "step {:>{}}/{}  loss {:.4f}  {} tokens/s", step, std::to_string(last_step_).size(),
      last_step_, line["loss"].get<double>(), format_count(line["tokens_per_s"].get<double>()));
  if (step >= last_step_) {
    return text + fmt::format("  took {}", format_duration(seconds_since(start_)));
  }
  // The first step includes the libraries' warm-up, so the estimate leaves it out.
  if (step > first_step_) {
    const double pace = seconds_since(first_step_end_) / static_cast<double>(step - first_step_);
    const double left = pace * static_cast<double>(last_step_ - step);
    text += fmt::format("  {} left", format_duration(left));
  }
  return text;
}

void Progress::draw_bar(int64_t step, const std::string& figures) {
  // The line must fit the terminal, since a wrapped line cannot be redrawn. The figures get a fixed
  // room, so that the bar keeps its width as they change.
  constexpr int64_t room_for_figures = 66;
  const int64_t columns = std::max(terminal_columns(out_) - 1, 1);
  const int64_t width = std::min<int64_t>(columns - room_for_figures, 40);
  bar_.clear();
  if (width >= 8) {
    const int64_t filled = std::min(width, width * step / std::max<int64_t>(last_step_, 1));
    bar_ = fmt::format("[{:<{}}] ", std::string(filled, '#'), width);
  }
  bar_ = (bar_ + figures).substr(0, columns);
  show(out_, fmt::format("{}{}", clear_line, bar_));
}

}  // namespace weft
