// The lock file is locked in two ways. flock is exact, but some file systems refuse it and others
// apply it to one node only. The holder therefore also writes a signature into the file, with a
// heartbeat counter. A signature whose counter has stopped belongs to a dead job.
#include "checkpoint/run_lock.h"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <future>
#include <sstream>
#include <thread>

#include "io/file.h"
#include "parallel/world.h"

namespace weft {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

constexpr int64_t record_bytes = 512;
constexpr Duration retry_interval{20};
constexpr Duration settling_time{200};
// With the default patience of 5 s, the heartbeat comes every second and a lock expires after 15 s.
constexpr int beats_per_patience = 5;
constexpr int silence_in_patiences = 3;

std::string first_line_of(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// Identifies the boot and the PID namespace. Process ids can be compared only where it is equal.
std::string process_space() {
  std::error_code ignored;
  return fmt::format("{}/{}", first_line_of("/proc/sys/kernel/random/boot_id"),
                     fs::read_symlink("/proc/self/ns/pid", ignored).string());
}

bool has_ended(int64_t pid) {
  const std::string status = first_line_of(fmt::format("/proc/{}/stat", pid));
  if (!status.empty()) return status.find(") Z ") != std::string::npos;
  return getpgid(static_cast<pid_t>(pid)) < 0 && errno == ESRCH;
}

struct Signer {
  std::string host;
  int64_t pid = 0;
  std::string process_space;
};

Signer signer_of(const std::string& record) {
  Signer signer;
  std::istringstream(record) >> signer.host >> signer.pid >> signer.process_space;
  return signer;
}

}  // namespace

class RunLock::Holder {
 public:
  Holder(const fs::path& run_dir, const std::string& host, Duration patience)
      : path_(run_dir / ".lock"),
        file_(path_, File::Mode::create),
        host_(host),
        signature_(fmt::format("{} {} {} {}", host, getpid(), process_space(), unique_token())) {
    const bool has_flock = take_flock(patience);
    outwait_signer(has_flock, patience);
    sign(0);
    // If several jobs found the file free at the same time, the last one to sign it wins.
    if (!has_flock) std::this_thread::sleep_for(settling_time);
    if (!holds()) refuse_second_job();
    heartbeat_ = std::thread([this, patience] { beat(patience / beats_per_patience); });
  }

  ~Holder() {
    stop_.set_value();
    heartbeat_.join();
    try {
      if (holds()) file_.resize(0);
    } catch (const Error&) {  // The next job then assumes that this one was killed.
    }
  }

  bool holds() const { return read_record().starts_with(signature_); }

 private:
  // NFS shows other nodes' writes only across a close and an open.
  std::string read_record() const { return File(path_, File::Mode::read).read_up_to(record_bytes); }

  void sign(int64_t beat) {
    const std::string record = fmt::format("{} {}", signature_, beat);
    File(path_, File::Mode::write).write(0, fmt::format("{:{}}\n", record, record_bytes - 1));
  }

  [[noreturn]] void refuse_second_job() const {
    const Signer signer = signer_of(read_record());
    refuse("another job{} is using {}. Wait for it to end, or choose another run.dir.",
           signer.pid > 0 ? fmt::format(" (process {} on {})", signer.pid, signer.host) : "",
           path_.parent_path().string());
  }

  /// Waits a little, because the ranks of a killed job outlive their launcher.
  bool take_flock(Duration patience) {
    const Clock::time_point deadline = Clock::now() + patience;
    while (flock(file_.descriptor(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK && errno != EINTR) return false;
      if (Clock::now() > deadline) refuse_second_job();
      std::this_thread::sleep_for(retry_interval);
    }
    return true;
  }

  bool is_surely_gone(const Signer& signer, bool has_flock) const {
    if (signer.pid <= 0) return true;
    if (signer.host != host_ || signer.process_space != process_space()) return false;
    return has_flock || has_ended(signer.pid);
  }

  void outwait_signer(bool has_flock, Duration patience) const {
    const Clock::time_point start = Clock::now();
    const std::string first = read_record();
    for (std::string record = first; !is_surely_gone(signer_of(record), has_flock);
         record = read_record()) {
      const auto waited = Clock::now() - start;
      if (record != first && waited > patience) refuse_second_job();
      if (waited > patience * silence_in_patiences) return;
      std::this_thread::sleep_for(retry_interval);
    }
  }

  void beat(Duration interval) {
    const std::future<void> stopped = stop_.get_future();
    for (int64_t count = 1; stopped.wait_for(interval) == std::future_status::timeout; ++count) {
      try {
        if (holds()) sign(count);
      } catch (const Error&) {  // confirm() reports a fault that lasts.
      }
    }
  }

  fs::path path_;
  File file_;
  std::string host_;
  std::string signature_;
  std::promise<void> stop_;
  std::thread heartbeat_;
};

RunLock::RunLock(World& world, fs::path run_dir, Duration patience) : run_dir_(std::move(run_dir)) {
  world.agree([&] {
    if (world.rank() != 0) return;
    create_folder(run_dir_);
    holder_ = std::make_unique<Holder>(run_dir_, world.host(), patience);
  });
}

RunLock::~RunLock() = default;

void RunLock::confirm() const {
  if (holder_ && !holder_->holds()) {
    fail("another job has taken over {}, so this one stops writing", run_dir_.string());
  }
}

}  // namespace weft
