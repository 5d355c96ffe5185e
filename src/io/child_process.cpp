#include "io/child_process.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>

#include "io/file.h"

namespace weft {
namespace {

constexpr uint64_t max_message_bytes = uint64_t{1} << 32;

bool send_all(int socket, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return true;
}

bool receive_all(int socket, void* out, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = recv(socket, static_cast<char*>(out) + done, bytes - done, MSG_WAITALL);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += count;
  }
  return true;
}

/// Returns 0, or an errno.
int spawn_on_socket(std::vector<std::string>& command, int socket, pid_t& process) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, socket, STDOUT_FILENO);
  // A terminal or Slurm signals all of a job's processes, and a child's death would pass for a
  // fault of the input.
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2}) sigaddset(&blocked, signal);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  const int error = posix_spawnp(&process, words[0], &actions, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

bool send_message(int socket, std::string_view message) {
  const uint64_t size = message.size();
  return send_all(socket, bytes_of(&size)) && send_all(socket, message);
}

std::optional<std::string> receive_message(int socket) {
  uint64_t size = 0;
  if (!receive_all(socket, &size, sizeof size) || size > max_message_bytes) return {};
  std::string message(size, '\0');
  if (!receive_all(socket, message.data(), size)) return {};
  return message;
}

ChildProcess::ChildProcess(std::vector<std::string> command, std::string_view cure) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw FileError("start", command[0], errno);
  }
  const int error = spawn_on_socket(command, ends[1], process_);
  close(ends[1]);
  socket_ = ends[0];
  if (error == 0) return;
  close(socket_);
  if (error == EAGAIN || error == ENOMEM) throw FileError("start", command[0], error);
  refuse("cannot start {}: {}. {}", command[0], std::generic_category().message(error), cure);
}

ChildProcess::~ChildProcess() {
  if (process_ >= 0) kill(process_, SIGKILL);
  fatal_signal();
  close(socket_);
}

int ChildProcess::fatal_signal() {
  if (process_ < 0) return 0;
  shutdown(socket_, SHUT_RDWR);
  int status = 0;
  while (waitpid(process_, &status, 0) < 0 && errno == EINTR) {
  }
  process_ = -1;
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

}  // namespace weft
