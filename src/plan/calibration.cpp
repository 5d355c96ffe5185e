#include "plan/calibration.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <random>

#include "base/clock.h"
#include "io/file.h"
#include "io/shared_storage.h"
#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/node.h"
#include "parallel/network.h"
#include "plan/job.h"
#include "train/setup.h"

namespace weft {
namespace {

/// These are large enough to reach the full rates, and small enough for a job of under a minute.
struct TestSizes {
  int64_t matrix_edge;
  int gemm_calls;
  int64_t buffer_bytes;
  int64_t message_bytes;
  int calls;
  int64_t file_bytes;
};
constexpr TestSizes gpu_test_sizes{8192, 300, int64_t{1} << 30, 256 << 20, 4, int64_t{1} << 30};
constexpr TestSizes cpu_test_sizes{512, 4, 64 << 20, 4 << 20, 1, 16 << 20};

/// Splits the ranks by a key, and returns the group of `rank`.
Group group_by(const std::vector<int>& keys, int rank) {
  Group group;
  for (int other = 0; other < std::ssize(keys); ++other) {
    if (keys[other] == keys[rank]) group.push_back(other);
  }
  return group;
}

class Calibrator {
 public:
  Calibrator(World& world, Device& device, Network& network)
      : world_(world),
        device_(device),
        network_(network),
        compute_(device.compute()),
        sizes_(device.options().gpu ? gpu_test_sizes : cpu_test_sizes) {}

  void time_device(RankRates& rates) {
    const int64_t edge = sizes_.matrix_edge;
    const DType dtype = device_.options().gpu ? DType::bf16 : DType::fp32;
    const Buffer a = random_matrix(dtype, edge, edge);
    const Buffer b = random_matrix(dtype, edge, edge);
    const Buffer out = compute_.allocate(dtype, edge, edge);
    rates.gemm_flops =
        2 * static_cast<double>(edge * edge * edge) / seconds_of(sizes_.gemm_calls, [&] {
          kernels::gemm(compute_, {.a = a, .b = b, .transpose_b = true, .out = out});
        });

    const Buffer from = random_matrix(DType::fp32, 1, sizes_.buffer_bytes / 4);
    const Buffer to = compute_.allocate(DType::fp32, 1, from.cols);
    const auto bytes = static_cast<double>(from.bytes());
    rates.memory_bandwidth =
        2 * bytes / seconds_of(sizes_.calls, [&] { kernels::copy(compute_, from, to); });
    if (!device_.options().gpu) return;
    const Buffer pinned = device_.arena(Space::host).allocate(DType::fp32, 1, from.cols);
    rates.pcie_bandwidth = bytes / std::max(seconds_of(1, [&] { compute_.transfer(from, pinned); }),
                                            seconds_of(1, [&] { compute_.transfer(pinned, to); }));
  }

  /// Every rank takes part, even one that is alone in its group, since each test begins with a
  /// barrier.
  LinkRates time_links(const Group& members) {
    Communicator& group = network_.connect(members, Network::Links::all_pairs);
    Stream& stream = device_.stream(Stream::Role::state);
    const int size = group.size();
    const Buffer whole = compute_.allocate(DType::fp32, size, sizes_.message_bytes / 4 / size);
    const Buffer received = compute_.allocate(DType::fp32, size, whole.cols);
    kernels::fill(compute_, 0, whole);
    device_.synchronize();
    const Tensor own = whole.row_range(group.rank(), 1);
    const auto rate = [&](int passes, const auto& call) {
      return static_cast<double>(passes * (size - 1) * own.bytes()) /
             seconds_of(sizes_.calls, call);
    };
    LinkRates rates{{rate(1, [&] { group.all_gather(stream, own, whole); }),
                     rate(1, [&] { group.reduce_scatter(stream, whole, own); }),
                     rate(2, [&] { group.all_reduce(stream, whole); }),
                     rate(1, [&] { group.all_to_all(stream, whole, received); })}};

    for (int round = 0; round < 3; ++round) {
      const int partner = partner_of(group.rank(), size, round);
      const double seconds = seconds_of(sizes_.calls, [&] {
        if (partner == group.rank()) return;
        const Message send{partner, whole};
        const Message receive{partner, received};
        group.exchange(stream, std::span(&send, 1), std::span(&receive, 1));
      });
      if (partner == group.rank()) continue;
      rates.bandwidths.back() =
          std::max(rates.bandwidths.back(), static_cast<double>(whole.bytes()) / seconds);
    }
    const Tensor words = whole.flat().col_range(0, size);
    const double seconds = seconds_of(16 * sizes_.calls, [&] {
      group.all_gather(stream, words.col_range(group.rank(), 1), words);
    });
    if (size > 1) rates.hop_seconds = seconds / (size - 1);
    return rates;
  }

  /// Each rank writes a file of its own and reads it back, past its node's cache.
  void time_disk(const std::filesystem::path& folder, RankRates& rates) {
    constexpr double most_seconds = 5;
    std::vector<uint64_t> block((4 << 20) / sizeof(uint64_t));
    std::ranges::generate(block, std::mt19937_64(world_.rank()));  // A disk may compress zeros.
    const std::string_view bytes = bytes_of(block.data(), block.size());
    File file = agreed(world_, [&] {
      File created(folder / (".weft-calibrate-" + unique_token()), File::Mode::create);
      // The file lives on without its name, so that no end of the job can leave it behind.
      std::filesystem::remove(created.path());
      return created;
    });
    int64_t written = 0;
    const auto job_rate = [&](const auto& work) {
      const auto start = std::chrono::steady_clock::now();
      world_.agree([&] { work(start); });
      std::array<double, 2> sums{static_cast<double>(written), seconds_since(start)};
      world_.sum(sums);
      return sums[0] / (sums[1] / world_.size());
    };
    rates.write_bandwidth = job_rate([&](auto start) {
      for (; written < sizes_.file_bytes && (written == 0 || seconds_since(start) < most_seconds);
           written += std::ssize(bytes)) {
        file.write(written, bytes);
        file.start_writeback(written, std::ssize(bytes));
      }
      file.sync();
    });
    drop_cached_pages(file);
    rates.read_bandwidth = job_rate([&](auto /*start*/) {
      for (int64_t offset = 0; offset < written; offset += std::ssize(bytes)) {
        file.read_at(offset, block.data(), std::ssize(bytes));
      }
    });
  }

 private:
  /// In three rounds, each member meets both of its neighbours in the ring. One with a slow link is
  /// then slow with both, and they are not. A member that sits a round out is its own partner.
  static int partner_of(int member, int size, int round) {
    if (round == 2) return member == 0 ? size - 1 : member == size - 1 ? 0 : member;
    const int partner = member % 2 == round ? member + 1 : member - 1;
    return partner >= 0 && partner < size ? partner : member;
  }

  Buffer random_matrix(DType dtype, int64_t rows, int64_t cols) const {
    Buffer drawn = compute_.allocate(DType::fp32, rows, cols);
    kernels::fill_normal(compute_, {.index_stride = cols}, drawn);
    if (dtype == DType::fp32) return drawn;
    Buffer rounded = compute_.allocate(dtype, rows, cols);
    kernels::copy(compute_, drawn, rounded);
    return rounded;
  }

  /// Returns the time of one call in the best of a few rounds, or in one round if that is long.
  double seconds_of(int calls, const std::function<void()>& call) {
    constexpr int rounds = 3;
    constexpr double long_round_seconds = 1;
    const auto time_calls = [&](int count) {
      world_.barrier();
      const auto start = std::chrono::steady_clock::now();
      for (int index = 0; index < count; ++index) call();
      device_.synchronize();
      return seconds_since(start);
    };
    time_calls(std::max(calls / 4, 1));  // This warms up.
    double best = INFINITY;
    for (int round = 0; round < rounds; ++round) {
      best = std::min(best, time_calls(calls));
      if (world_.any(best > long_round_seconds)) break;
    }
    return std::max(best, 1e-9) / calls;
  }

  World& world_;
  Device& device_;
  Network& network_;
  Stream& compute_;
  TestSizes sizes_;
};

}  // namespace

Calibration calibrate(World& world, const std::optional<std::filesystem::path>& folder) {
  std::optional<NcclLog> log;
  if (built_for_gpu()) log.emplace();
  const std::unique_ptr<Device> device = open_device(world, {});
  RankRates own{
      .device_bytes = device->options().gpu ? device->free_bytes() + gpu_context_bytes : 0,
      .host_bytes = available_host_bytes()};
  const std::unique_ptr<Network> network = make_network(world, *device);

  // Across nodes, a rank works with those that have its place on theirs, and so uses its own port.
  std::vector<int> nodes;
  std::vector<int> places;
  std::map<int, int> filled;
  for (int rank = 0; rank < world.size(); ++rank) {
    nodes.push_back(world.node_of(rank));
    places.push_back(filled[nodes.back()]++);
  }
  Calibrator calibrator(world, *device, *network);
  if (folder) calibrator.time_disk(*folder, own);
  calibrator.time_device(own);
  if (std::ssize(filled) < world.size()) {
    own.node = calibrator.time_links(group_by(nodes, world.rank()));
  }
  if (filled.size() > 1) own.network = calibrator.time_links(group_by(places, world.rank()));

  Calibration result{device->name(), gpu_name_of(*device), filled.begin()->second};
  const NcclTransport transport = parse_nccl_log(log ? log->text() : "");
  const std::vector<std::string> rates = world.gather(bytes_of(&own));
  const std::vector<std::string> networks = world.gather(transport.network);
  const std::vector<std::string> sockets = world.gather(transport.used_sockets ? "yes" : "");
  for (int rank = 0; rank < world.size(); ++rank) {
    result.hosts.push_back(world.host_of(rank));
    std::memcpy(static_cast<void*>(&result.ranks.emplace_back()), rates[rank].data(), sizeof own);
    result.transports.push_back({networks[rank], !sockets[rank].empty()});
  }
  return result;
}

}  // namespace weft
