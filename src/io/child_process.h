// A program that weft starts, and exchanges messages with through its standard input and output.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace weft {

/// A message is its size, as 8 bytes, and then its content. This returns false if the other end has
/// closed the socket.
bool send_message(int socket, std::string_view message);
/// Returns nothing if the other end has closed the socket.
std::optional<std::string> receive_message(int socket);

class ChildProcess {
 public:
  /// The program is looked for on PATH. `cure` ends the refusal if it cannot be started. The child
  /// does not get the signals that ask a job to stop, and must end when its input does.
  ChildProcess(std::vector<std::string> command, std::string_view cure);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  /// If the child has ended, the next receive() says so.
  void send(std::string_view message) const { send_message(socket_, message); }
  /// Returns nothing if the child has ended.
  std::optional<std::string> receive() const { return receive_message(socket_); }
  /// Waits for a child that has ended. Returns the signal that ended it, or 0 if it exited.
  int fatal_signal();

 private:
  pid_t process_ = -1;
  int socket_ = -1;
};

}  // namespace weft
