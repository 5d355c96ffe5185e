#include "train/stopping.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "base/error.h"
#include "io/text_file.h"

namespace weft {
namespace {

using Seconds = std::chrono::duration<double>;

/// Steps and saves may take longer than they did when they were measured.
constexpr double safety_factor = 1.5;
/// The write speed of a busy shared file system, in bytes per second.
constexpr double guessed_save_speed = 500e6;
/// The most seconds that are set aside for shutting down and for unmeasured work.
constexpr double longest_margin = 60;
/// Longer limits are cut to this many seconds, so that time points cannot overflow.
constexpr double longest_limit = 1e9;

/// After a stop request, start-up gets this long to reach the training loop, which stops more
/// cleanly than an abort does.
constexpr std::chrono::seconds start_up_grace(3);

struct Cause {
  int signal;
  const char* text;
};

/// The entries are in the order of StopReason.
constexpr Cause causes[] = {{0, "nothing asks for a stop"}, {0, "the Slurm job's end is near"},
                            {0, "run.time-limit is near"},  {SIGPIPE, "the output was closed"},
                            {SIGXCPU, "SIGXCPU arrived"},   {SIGHUP, "SIGHUP arrived"},
                            {SIGINT, "SIGINT arrived"},     {SIGTERM, "SIGTERM arrived"},
                            {SIGUSR2, "SIGUSR2 arrived"},   {SIGUSR1, "SIGUSR1 arrived"}};

/// This is a global because a signal handler can reach nothing else.
std::atomic<int> caught_signal = 0;
static_assert(decltype(caught_signal)::is_always_lock_free);

void note_signal(int signal) { caught_signal = signal; }

std::optional<int64_t> whole_number(const char* text) {
  if (text == nullptr) return std::nullopt;
  std::string_view digits = text;
  if (digits.ends_with('\n')) digits.remove_suffix(1);
  return as_number<int64_t>(digits);
}

/// Returns this job's id for squeue. One element of a job array has the id of the array itself, for
/// which squeue would list every element, so elements are named as ARRAY_INDEX.
std::optional<std::string> slurm_job() {
  const std::optional<int64_t> array = whole_number(std::getenv("SLURM_ARRAY_JOB_ID"));
  const std::optional<int64_t> element = whole_number(std::getenv("SLURM_ARRAY_TASK_ID"));
  if (array && element) return fmt::format("{}_{}", *array, *element);
  const std::optional<int64_t> job = whole_number(std::getenv("SLURM_JOB_ID"));
  return job ? std::optional(std::to_string(*job)) : std::nullopt;
}

std::optional<int64_t> ask_slurm_for_end(const std::string& job) {
  const std::string command =
      fmt::format("SLURM_TIME_FORMAT=%s timeout 20 squeue -h -j {} -o %e 2>/dev/null", job);
  // NOLINTNEXTLINE(bugprone-command-processor): slurm_job() makes `job` of numbers alone.
  const std::unique_ptr<FILE, int (*)(FILE*)> answer(popen(command.c_str(), "r"), pclose);
  char line[64] = {};
  return answer ? whole_number(std::fgets(line, sizeof line, answer.get())) : std::nullopt;
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action {};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  struct sigaction on_hang_up {};
  sigaction(SIGHUP, nullptr, &on_hang_up);
  for (const Cause& cause : causes) {
    const bool is_under_nohup = cause.signal == SIGHUP && on_hang_up.sa_handler == SIG_IGN;
    if (cause.signal != 0 && !is_under_nohup) sigaction(cause.signal, &action, nullptr);
  }
  std::signal(SIGXFSZ, SIG_IGN);  // A write beyond `ulimit -f` then fails like any other.
}

std::optional<double> slurm_seconds_left() {
  const std::optional<std::string> job = slurm_job();
  if (!job) return std::nullopt;
  // squeue comes first because it knows of a changed limit. The variable serves if squeue is
  // missing.
  std::optional<int64_t> end = ask_slurm_for_end(*job);
  if (!end) end = whole_number(std::getenv("SLURM_JOB_END_TIME"));
  if (!end) return std::nullopt;
  const Seconds now = std::chrono::system_clock::now().time_since_epoch();
  const double left = static_cast<double>(*end) - now.count();
  // This job is still running, so an end time in the past was inherited from another job.
  return left > 0 ? std::optional(left) : std::nullopt;
}

std::string describe(StopReason reason) { return causes[static_cast<int>(reason)].text; }

Stopping::Stopping(const Limits& limits) : start_(limits.start) {
  catch_stop_signals();
  const auto deadline = [](Clock::time_point from, double seconds) {
    const Seconds length(std::min(seconds, longest_limit));
    return Deadline{from + std::chrono::duration_cast<Clock::duration>(length), length.count()};
  };
  if (limits.time_limit) time_limit_ = deadline(limits.start, *limits.time_limit);
  if (limits.slurm_left) slurm_end_ = deadline(Clock::now(), *limits.slurm_left);
}

void Stopping::watch_start_up(World& world) {
  start_up_watch_ = std::jthread([this, &world](const std::stop_token& ended) {
    for (Clock::time_point calm = Clock::now(); !ended.stop_requested();) {
      const StopReason why = reason();
      if (!is_signal(why)) calm = Clock::now();
      if (Clock::now() - calm > start_up_grace) {
        world.abort({ExitCode::stopped_early,
                     fmt::format("stopped while starting: {}. Run the same command to go on.",
                                 describe(why))});
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  });
}

bool Stopping::interrupts_tokenising() const {
  const StopReason why = reason();
  return is_signal(why) || (why != StopReason::none && Clock::now() - start_ > start_up_grace);
}

/// The estimate decays slowly. The first step is often the longest, but a later one may be as long.
void Stopping::record_step(double seconds) {
  step_seconds_ = std::max(seconds, 0.9 * step_seconds_);
}

void Stopping::record_save(double seconds) {
  save_seconds_ = std::max(seconds, save_seconds_.value_or(0));
}

void Stopping::expect_save_of(int64_t bytes) {
  guessed_save_seconds_ = static_cast<double>(bytes) / guessed_save_speed;
}

bool Stopping::near(const std::optional<Deadline>& deadline, Clock::time_point now) const {
  if (!deadline) return false;
  // The guess is capped, or else a run in short jobs might never get far enough to measure a save.
  const double save = save_seconds_.value_or(std::min(guessed_save_seconds_, deadline->length / 4));
  const double leaving = std::min(deadline->length / 10, longest_margin);
  return Seconds(deadline->end - now).count() <= safety_factor * (step_seconds_ + save) + leaving;
}

StopReason Stopping::reason(Clock::time_point now) const {
  if (const int signal = caught_signal; signal != 0) {
    return static_cast<StopReason>(std::ranges::find(causes, signal, &Cause::signal) - causes);
  }
  if (near(time_limit_, now)) return StopReason::time_limit;
  return near(slurm_end_, now) ? StopReason::slurm_end : StopReason::none;
}

}  // namespace weft
