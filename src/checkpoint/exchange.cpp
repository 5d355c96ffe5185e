#include "checkpoint/exchange.h"

#include <algorithm>
#include <exception>
#include <future>
#include <span>

#include "checkpoint/extents.h"
#include "checkpoint/value_writer.h"

namespace weft::checkpoint {
namespace {

/// What one rank will send to another in a round.
struct Offer {
  int64_t boxes = 0;
  int64_t values = 0;
  int64_t sender_failed = 0;
};

std::span<std::byte> memory_of(const Tensor& row) {
  return {row.as<std::byte>(), static_cast<size_t>(row.bytes())};
}

/// In each round, every rank assembles one extent and writes it while the next round's values
/// arrive. An extent bounds what a rank receives in a round and what it sends to any one rank.
class ValueExchange {
 public:
  ValueExchange(const SaveGroup& group, const OwnedValues& owned, Stream* stream,
                const Tensor& buffer, const std::filesystem::path& folder, const Index& index)
      : group_(group),
        owned_(owned),
        stream_(stream),
        extents_(index, group.size()),
        writer_(folder, index) {
    const int64_t room = Extents::most_values(index.layout.shards().total, group.size());
    extent_ = buffer.col_range(0, room);
    if (group.size() == 1) return;
    inbox_ = buffer.col_range(room, room);
    outbox_ = buffer.col_range(2 * room, room);
  }

  std::vector<uint32_t> run() {
    for (int64_t round = 0; round < extents_.rounds() && run_round(round); ++round) continue;
    wait_for_write();
    if (failure_) std::rethrow_exception(failure_);
    return writer_.finish();
  }

 private:
  using Boxes = std::vector<OwnedBox>;

  /// Returns false on all ranks if any has failed.
  bool run_round(int64_t round) {
    std::vector<Boxes> outgoing(group_.size());
    std::vector<Offer> offers(group_.size(), {.sender_failed = failure_ ? 1 : 0});
    for (int to = 0; to < group_.size(); ++to) {
      outgoing[to] = owned_.within(extents_.of(to, round));
      if (to == group_.rank()) continue;
      offers[to].boxes = std::ssize(outgoing[to]);
      for (const OwnedBox& box : outgoing[to]) offers[to].values += box.values.size();
    }
    const std::vector<Offer> incoming = group_.all_to_all(offers);
    if (std::ranges::any_of(incoming, &Offer::sender_failed)) return false;

    // Every receive is posted before any rank waits for a send, so no two wait for each other.
    Requests receives = group_.requests();
    const std::vector<StreamBox> received = post_receives(receives, incoming);
    send(outgoing, offers);
    receives.wait();
    write(extents_.of(group_.rank(), round), outgoing[group_.rank()], received);
    return true;
  }

  /// The places arrive in the returned vector, and their values in the same order in the inbox.
  std::vector<StreamBox> post_receives(Requests& receives, const std::vector<Offer>& incoming) {
    int64_t boxes = 0;
    for (const Offer& offer : incoming) boxes += offer.boxes;
    std::vector<StreamBox> places(boxes);
    Offer before;
    for (int from = 0; from < group_.size(); ++from) {
      const Offer& offer = incoming[from];
      if (offer.boxes == 0) continue;
      receives.receive(
          from, std::as_writable_bytes(std::span(places).subspan(before.boxes, offer.boxes)));
      receives.receive(from, memory_of(inbox_.col_range(before.values, offer.values)));
      before.boxes += offer.boxes;
      before.values += offer.values;
    }
    return places;
  }

  void send(const std::vector<Boxes>& outgoing, const std::vector<Offer>& offers) {
    Requests sends = group_.requests();
    std::vector<std::vector<StreamBox>> places(group_.size());
    int64_t used = 0;
    // Each rank starts with its neighbour, so that they do not all send to the same one.
    for (int distance = 1; distance < group_.size(); ++distance) {
      const int to = (group_.rank() + distance) % group_.size();
      if (offers[to].boxes == 0) continue;
      if (used + offers[to].values > outbox_.cols) {
        sends.wait();
        used = 0;
      }
      const Tensor packed = outbox_.col_range(used, offers[to].values);
      for (const OwnedBox& box : outgoing[to]) {
        copy_to_host(stream_, box, dense(outbox_, used, box.place));
        used += box.values.size();
        places[to].push_back(box.place);
      }
      finish_copies();
      sends.send(to, std::as_bytes(std::span(places[to])));
      sends.send(to, memory_of(packed));
    }
    sends.wait();
  }

  void write(Range range, const Boxes& own, const std::vector<StreamBox>& received) {
    wait_for_write();
    if (range.count == 0 || failure_) return;
    const auto in_extent = [&](const StreamBox& place) {
      return Tensor{extent_.as<float>() + (place.first - range.first), DType::fp32, place.rows,
                    place.cols, place.stride};
    };
    for (const OwnedBox& box : own) copy_to_host(stream_, box, in_extent(box.place));
    int64_t used = 0;
    for (const StreamBox& place : received) {
      copy_to_host(stream_, {place, dense(inbox_, used, place)}, in_extent(place));
      used += place.rows * place.cols;
    }
    finish_copies();
    writing_ = std::async(std::launch::async,
                          [this, range] { writer_.write(range, extent_.as<float>()); });
  }

  void wait_for_write() {
    try {
      if (writing_.valid()) writing_.get();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  }

  static Tensor dense(const Tensor& row, int64_t first, const StreamBox& shape) {
    return row.col_range(first, shape.rows * shape.cols).reshaped(shape.rows, shape.cols);
  }

  void finish_copies() {
    if (stream_ != nullptr) stream_->synchronize();
  }

  const SaveGroup& group_;
  const OwnedValues& owned_;
  Stream* stream_;
  Extents extents_;
  ValueWriter writer_;
  Tensor extent_;
  Tensor inbox_;
  Tensor outbox_;
  std::exception_ptr failure_;
  std::future<void> writing_;
};

}  // namespace

int64_t exchange_buffer_values(int64_t total, int ranks) {
  return Extents::most_values(total, ranks) * (ranks == 1 ? 1 : 3);
}

std::vector<uint32_t> exchange_and_write(const SaveGroup& group, const OwnedValues& owned,
                                         Stream* stream, const Tensor& buffer,
                                         const std::filesystem::path& folder, const Index& index) {
  return ValueExchange(group, owned, stream, buffer, folder, index).run();
}

}  // namespace weft::checkpoint
