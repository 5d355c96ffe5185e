#include "parallel/requests.h"

#include <algorithm>

namespace weft {
namespace {

/// Messages are sent in fragments because MPI's counts are int. Small fragments also let the
/// watchdog see that a long transfer is making progress.
constexpr size_t fragment_bytes = size_t{1} << 20;

/// As in NCCL, messages are not matched by tag. A tag only tells the receiver where a message ends.
enum RequestTag { more_follows, last_fragment };

template <class Byte, class Post>
void for_each_fragment(std::span<Byte> bytes, const Post& post) {
  for (size_t at = 0; at < bytes.size(); at += fragment_bytes) {
    const size_t count = std::min(fragment_bytes, bytes.size() - at);
    post(&bytes[at], static_cast<int>(count),
         at + count < bytes.size() ? more_follows : last_fragment);
  }
}

}  // namespace

void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(status, text, &length);
  report_lost("{} failed: {}", call, text);
}

Requests::Requests(Activity& activity, MPI_Comm communicator, std::string operation)
    : activity_(activity), wait_(activity, std::move(operation)), communicator_(communicator) {}

MPI_Request* Requests::add() {
  expected_.emplace_back();
  return &requests_.emplace_back(MPI_REQUEST_NULL);
}

void Requests::send(int to, std::span<const std::byte> bytes) {
  for_each_fragment(bytes, [&](const std::byte* fragment, int count, int tag) {
    check_mpi(MPI_Issend(fragment, count, MPI_BYTE, to, tag, communicator_, add()), "MPI_Issend");
  });
}

void Requests::receive(int from, std::span<std::byte> bytes) {
  for_each_fragment(bytes, [&](std::byte* fragment, int count, int tag) {
    check_mpi(MPI_Irecv(fragment, count, MPI_BYTE, from, MPI_ANY_TAG, communicator_, add()),
              "MPI_Irecv");
    expected_.back() = {count, tag};
  });
}

bool Requests::test_oldest() {
  int done = 0;
  MPI_Status status{};
  const int result = MPI_Test(&requests_[done_], &done, &status);
  if (result != MPI_ERR_TRUNCATE) check_mpi(result, "a transfer between ranks");
  if (done == 0) return false;
  if (const Fragment& fragment = expected_[done_]; fragment.bytes >= 0) {
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    expect(result == MPI_SUCCESS && bytes == fragment.bytes && status.MPI_TAG == fragment.tag,
           "both ends of a message to agree on its size");
  }
  ++done_;
  activity_.note_progress();
  return true;
}

bool Requests::test() {
  while (done_ < requests_.size()) {
    if (!test_oldest()) return false;
  }
  return true;
}

void Requests::wait() {
  while (done_ < requests_.size()) wait_.until([&] { return test_oldest(); });
  requests_.clear();
  expected_.clear();
  done_ = 0;
}

}  // namespace weft
