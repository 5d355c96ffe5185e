#pragma once

#include <map>
#include <memory>

#include "parallel/communicator.h"
#include "parallel/mesh.h"

namespace weft {

/// Makes and keeps one rank's communicators: NCCL on a GPU, MPI on a CPU, or ones that only count.
class Network {
 public:
  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  /// The first call for a group is collective among its members. A group of one costs nothing.
  Communicator& connect(const Group& group);

 private:
  virtual std::unique_ptr<Communicator> create(const Group& group) = 0;

  std::map<Group, std::unique_ptr<Communicator>> communicators_;
};

}  // namespace weft
