#include "parallel/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/clock.h"
#include "io/log.h"
#include "parallel/requests.h"

namespace weft {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr auto tick = 50ms;
constexpr auto longest_tick = 250ms;
/// Silence is judged after this fraction of the timeout, so that the job has ended when it expires.
constexpr double silent_fraction = 0.8;
/// CPU time above this fraction of the timeout counts as work. Idle threads use less.
constexpr double working_fraction = 1e-3;
constexpr int missed_pulses = 4;
constexpr std::string_view advice = " Run the job again, or raise run.timeout if it was only slow.";

enum Tag { pulse_tag, error_tag };

/// Both kinds of message are a number and a text.
std::string encode(int64_t number, const std::string& text) {
  return std::string(reinterpret_cast<const char*>(&number), sizeof number) + text;
}

std::pair<int64_t, std::string> decode(const std::string& message) {
  int64_t number = 0;
  std::memcpy(&number, message.data(), sizeof number);
  return {number, message.substr(sizeof number)};
}

bool is_done(MPI_Request& request) {
  int done = 0;
  return MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done != 0;
}

/// Returns false at once if a stop is requested.
bool sleep_unless_stopped(const std::stop_token& stop, Clock::duration duration) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, duration,
                                                 [&] { return stop.stop_requested(); });
}

}  // namespace

std::jthread watch_launch() {
  const char* const setting = std::getenv("WEFT_LAUNCH_TIMEOUT");
  char* end = nullptr;
  const long seconds = setting != nullptr ? std::strtol(setting, &end, 10) : 600;
  if (seconds <= 0 || seconds > 1'000'000 || (end != nullptr && *end != '\0')) {
    refuse("WEFT_LAUNCH_TIMEOUT must be a number of seconds from 1 to 1000000");
  }
  return std::jthread([seconds](const std::stop_token& stop) {
    if (!sleep_unless_stopped(stop, std::chrono::seconds(seconds))) return;
    fmt::print(stderr,
               "weft: MPI did not start within {} s, so a rank or a node is missing. Run the job "
               "again, or raise WEFT_LAUNCH_TIMEOUT if the launch was only slow.\n",
               seconds);
    std::_Exit(static_cast<int>(ExitCode::lost));
  });
}

Watchdog::Watchdog(Activity& activity, MPI_Comm world, const std::vector<std::string>& hosts)
    : activity_(activity), hosts_(hosts), roster_(hosts) {
  if (hosts.size() == 1) return;
  check_mpi(MPI_Comm_dup(world, &communicator_), "MPI_Comm_dup");
  MPI_Comm_rank(communicator_, &rank_);
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void Watchdog::run(const std::stop_token& stop) {
  Clock::time_point before = Clock::now();
  while (sleep_unless_stopped(stop, tick) && !activity_.abandoned()) {
    const Clock::time_point time = Clock::now();
    now_ += Seconds(std::min<Clock::duration>(time - before, longest_tick)).count();
    before = time;
    rank_ == 0 ? judge_all() : watch_rank_zero();
  }
}

/// The interval grows with the job, so that rank 0 receives at most a thousand pulses a second.
double Watchdog::pulse_interval() const {
  return std::max(0.1, 1e-3 * static_cast<double>(hosts_.size()));
}

double Watchdog::patience(double fraction_of_timeout) const {
  return std::max(fraction_of_timeout * timeout_, missed_pulses * pulse_interval());
}

void Watchdog::judge_all() {
  roster_.hear(0, activity_.pulse(working_fraction * timeout_), now_);
  receive_messages();
  if (reported_) {
    if (reported_->code() != ExitCode::lost) print_and_abort(*reported_);
    // A broken link is reported by the end that survives. Waiting briefly reveals which end died.
    if (now_ - reported_at_ <= patience(0)) return;
    const std::optional<std::string> silent = roster_.silence(now_, patience(0));
    print_and_abort({ExitCode::lost, (silent ? *silent + " " : "") + reported_->what()});
  }
  std::optional<std::string> verdict = roster_.silence(now_, patience(silent_fraction));
  if (!verdict) verdict = roster_.standstill(now_, patience(1));
  if (verdict) print_and_abort({ExitCode::lost, verdict->append(advice)});
}

void Watchdog::receive_messages() {
  // A probe that finds nothing may still have advanced MPI, so that the next one finds a message.
  for (int misses = 0; misses < 2;) {
    int found = 0;
    MPI_Status status{};
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, communicator_, &found, &status);
    misses = found != 0 ? 0 : misses + 1;
    if (found == 0) continue;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    std::string message(bytes, '\0');
    MPI_Recv(message.data(), bytes, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, communicator_,
             MPI_STATUS_IGNORE);
    const auto [number, text] = decode(message);
    if (status.MPI_TAG == pulse_tag) {
      roster_.hear(status.MPI_SOURCE, {number, text}, now_);
    } else if (!reported_) {
      reported_.emplace(static_cast<ExitCode>(number), text);
      reported_at_ = now_;
    }
  }
}

void Watchdog::watch_rank_zero() {
  const Pulse pulse = activity_.pulse(working_fraction * timeout_);
  if (is_done(sending_)) {
    if (now_ - sent_at_ < pulse_interval()) return;
    sent_pulse_ = encode(pulse.progress, pulse.waiting_in);
    sent_at_ = now_;
    MPI_Issend(sent_pulse_.data(), narrow(std::ssize(sent_pulse_)), MPI_BYTE, 0, pulse_tag,
               communicator_, &sending_);
    return;
  }
  // The last rank reports a silent rank 0, because it is the likeliest to be on another host. The
  // others wait longer, and report only if it does not.
  const bool deputy = rank_ + 1 == std::ssize(hosts_);
  const double limit =
      deputy ? patience(silent_fraction) : std::max(patience(0.95), patience(silent_fraction) + 3);
  if (now_ - sent_at_ <= limit) return;
  Roster own_view(hosts_);
  for (int rank = 1; rank < std::ssize(hosts_); ++rank) {
    own_view.hear(rank, rank == rank_ ? pulse : Pulse{}, now_);
  }
  print_and_abort({ExitCode::lost, own_view.silence(now_, limit)->append(advice)});
}

void Watchdog::end_job(const Error& error) {
  if (hosts_.size() == 1) print_and_abort(error);
  const std::string text = fmt::format("{}: {}", name_rank(rank_, hosts_), error.what());
  const std::string message = encode(static_cast<int64_t>(error.code()), text);
  if (!activity_.abandoned()) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(message.data(), narrow(std::ssize(message)), MPI_BYTE, 0, error_tag, communicator_,
              &request);
    const Clock::time_point start = Clock::now();
    while (seconds_since(start) < patience(0) + 5) {
      is_done(request);
      std::this_thread::sleep_for(tick);
    }
  }
  print_and_abort({error.code(), text});
}

void Watchdog::print_and_abort(const Error& error) {
  speaking_.lock();  // Never unlocked, so that only one thread prints.
  std::fflush(stdout);
  log_line(stderr, fmt::format("weft: {}", error.what()));
  const int code = static_cast<int>(error.code());
  if (hosts_.size() > 1) MPI_Abort(MPI_COMM_WORLD, code);
  std::_Exit(code);
}

void Watchdog::finish() {
  thread_ = {};  // Stops and joins it.
  if (communicator_ == MPI_COMM_NULL) return;
  const Clock::time_point start = Clock::now();
  const auto receive_until = [&](MPI_Request& request) {
    Activity::Wait(activity_, "the end of the job").until([&] {
      if (rank_ == 0) receive_messages();
      if (seconds_since(start) > patience(1)) {
        print_and_abort({ExitCode::lost, "a rank was lost as the job ended"});
      }
      return is_done(request);
    });
  };
  receive_until(sending_);
  MPI_Request barrier = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(communicator_, &barrier), "MPI_Ibarrier");
  receive_until(barrier);
  MPI_Comm_free(&communicator_);
}

}  // namespace weft
