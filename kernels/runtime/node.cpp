#include "kernels/node.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <vector>

namespace weft {
namespace {

using Path = std::filesystem::path;

/// Reads the number after the word `key` in a file or, without a key, the file's first word.
/// Returns nothing if that is not a number, as with the cgroup value "max".
std::optional<int64_t> read_number(const Path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// Returns the folders of this process's cgroups and of all their ancestors, for cgroup v1 and v2.
std::vector<Path> control_groups(const std::string& controller) {
  const Path root = "/sys/fs/cgroup";
  std::vector<Path> folders;
  std::ifstream file("/proc/self/cgroup");
  for (std::string id, names, group;
       getline(file, id, ':') && getline(file, names, ':') && getline(file, group);) {
    const bool named = ("," + names + ",").find("," + controller + ",") != std::string::npos;
    if (!named && !names.empty()) continue;
    folders.push_back(named ? root / controller : root);
    for (const Path& part : Path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

int64_t cores_in_quota() {
  int64_t cores = no_limit;
  for (const Path& group : control_groups("cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      quota = read_number(group / "cpu.cfs_quota_us").value_or(0);
      period = read_number(group / "cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) cores = std::min(cores, divide_up(quota, period));
  }
  return cores;
}

int64_t room_in(const Path& group, const char* limit, const char* usage,
                const std::string& prefix) {
  const std::optional<int64_t> most = read_number(group / limit);
  if (!most || *most >= no_limit) return no_limit;
  // The page cache counts as available, because Linux evicts it before it kills a process.
  const int64_t cached = read_number(group / "memory.stat", prefix + "inactive_file").value_or(0) +
                         read_number(group / "memory.stat", prefix + "active_file").value_or(0);
  return std::clamp<int64_t>(*most - read_number(group / usage).value_or(0) + cached, 0, *most);
}

}  // namespace

int64_t cores_of(pid_t process) {
  std::vector<cpu_set_t> mask(8);  // One set holds 1,024 cores.
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  return sched_getaffinity(process, bytes, mask.data()) == 0 ? CPU_COUNT_S(bytes, mask.data()) : 1;
}

int threads_for_rank(int node_ranks) {
  constexpr long most_threads = 4096;
  if (const char* text = std::getenv("OMP_NUM_THREADS"); text != nullptr && *text != '\0') {
    char* end = nullptr;
    const long threads = std::strtol(text, &end, 10);
    if (threads < 1 || threads > most_threads || (*end != '\0' && *end != ',')) {
      refuse("OMP_NUM_THREADS is '{}'. Set it to a number from 1 to {}, or unset it.", text,
             most_threads);
    }
    return narrow(threads);
  }
  // A rank that the launcher bound to cores keeps them, and unbound ranks divide the launcher's
  // cores among themselves. Both are limited by the cgroup's CPU quota.
  const int64_t own = cores_of(0);
  const int64_t shared = std::min(std::max(own, cores_of(getppid())), cores_in_quota());
  return narrow(std::clamp<int64_t>(shared / node_ranks, 1, own));
}

int64_t available_host_bytes() {
  const std::optional<int64_t> kibibytes = read_number("/proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const Path& group : control_groups("memory")) {
    bytes = std::min({bytes, room_in(group, "memory.max", "memory.current", ""),
                      room_in(group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")});
  }
  return bytes;
}

}  // namespace weft
