#include "train/stopping.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <ctime>

#include "tests/support/catch.h"
#include "tests/support/temporary_folder.h"

namespace weft {
namespace {

/// Returns the first whole second after `start` at which a stop is requested.
int first_stop(const Stopping& stopping, Stopping::Clock::time_point start) {
  int second = 0;
  while (stopping.reason(start + std::chrono::seconds(second)) == StopReason::none) ++second;
  return second;
}

TEST_CASE("a time limit leaves room for a step, a save and leaving") {
  const Stopping::Limits limits{.time_limit = 3600};
  Stopping stopping(limits);
  CHECK(first_stop(stopping, limits.start) == 3600 - 60);

  stopping.record_step(20);
  stopping.expect_save_of(50'000'000'000);
  CHECK(first_stop(stopping, limits.start) == 3600 - 60 - 30 - 150);

  stopping.expect_save_of(int64_t{1} << 60);
  CHECK(first_stop(stopping, limits.start) > 1800);

  stopping.record_save(40);
  stopping.record_save(10);
  CHECK(first_stop(stopping, limits.start) == 3600 - 60 - 30 - 60);
  CHECK(stopping.reason(limits.start + std::chrono::hours(1)) == StopReason::time_limit);
}

TEST_CASE("the nearer limit counts, and no limit never stops") {
  const auto later = Stopping::Clock::now() + std::chrono::seconds(95);
  CHECK(Stopping({.time_limit = 1e30, .slurm_left = 100}).reason(later) == StopReason::slurm_end);
  CHECK(Stopping({.time_limit = 1e30}).reason(later) == StopReason::none);
  CHECK(Stopping({}).reason(later) == StopReason::none);
}

TEST_CASE("a signal only sets a flag, also when it comes twice") {
  const auto [signal, reason] = GENERATE(table<int, StopReason>(
      {{SIGUSR1, StopReason::warning_signal}, {SIGTERM, StopReason::terminate_signal}}));
  const pid_t child = fork();  // The flag is global and stays set, so a child runs the test.
  if (child == 0) {
    const Stopping stopping({});
    raise(signal);
    raise(signal);
    _exit(static_cast<int>(stopping.reason()));
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  REQUIRE(WIFEXITED(status));
  CHECK(WEXITSTATUS(status) == static_cast<int>(reason));
}

TEST_CASE("Slurm's end time comes from squeue, or else from the environment") {
  const testing::TemporaryFolder folder;
  const char* const usual_path = std::getenv("PATH");
  const std::string path = usual_path != nullptr ? usual_path : "/usr/bin";
  setenv("PATH", (folder.path().string() + ":" + path).c_str(), 1);
  const auto left_if_squeue_says = [&](const std::string& answer) {
    permissions(folder.write("squeue", "#!/bin/sh\necho " + answer),
                std::filesystem::perms::owner_all);
    return slurm_seconds_left().value_or(-1);
  };
  const auto in_seconds = [](int seconds) { return std::to_string(std::time(nullptr) + seconds); };

  setenv("SLURM_JOB_ID", "12", 1);
  setenv("SLURM_JOB_END_TIME", in_seconds(9000).c_str(), 1);
  CHECK(left_if_squeue_says(in_seconds(5000)) == Approx(5000).margin(100));
  CHECK(left_if_squeue_says("") == Approx(9000).margin(100));
  unsetenv("SLURM_JOB_END_TIME");
  CHECK(left_if_squeue_says("NONE") == -1);
  setenv("SLURM_ARRAY_JOB_ID", "12", 1);
  setenv("SLURM_ARRAY_TASK_ID", "3", 1);
  const std::string only_of_the_element = "$([ $3 = 12_3 ] && echo " + in_seconds(700) + ")";
  CHECK(left_if_squeue_says(only_of_the_element) == Approx(700).margin(100));
  unsetenv("SLURM_ARRAY_JOB_ID");
  unsetenv("SLURM_ARRAY_TASK_ID");
  setenv("SLURM_JOB_ID", "12; true", 1);
  CHECK(left_if_squeue_says(in_seconds(5000)) == -1);
  unsetenv("SLURM_JOB_ID");
  setenv("PATH", path.c_str(), 1);
}

}  // namespace
}  // namespace weft
