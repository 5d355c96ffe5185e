// Describes a collective or an exchange without its data, for whatever counts, checks or times it.
#pragma once

#include <compare>
#include <vector>

#include "parallel/communicator.h"

namespace weft {

/// One message of an exchange.
struct Transfer {
  int peer = 0;  ///< A world rank.
  DType dtype = DType::fp32;
  int64_t bytes = 0;

  auto operator<=>(const Transfer&) const = default;
};

struct Call {
  int group = 0;  ///< An index into Traffic::groups.
  Stream::Role role = Stream::Role::compute;
  Operation operation = Operation::connect;
  DType dtype = DType::fp32;  ///< Unused in an exchange.
  int64_t bytes = 0;  ///< The size of a collective's whole tensor, or of all an exchange's sends.
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;

  auto operator<=>(const Call&) const = default;
};

/// These two leave `group` at 0.
Call collective_call(const Stream& stream, Operation operation, const Tensor& whole);
Call exchange_call(const Stream& stream, const Group& members, std::span<const Message> sends,
                   std::span<const Message> receives);

}  // namespace weft
