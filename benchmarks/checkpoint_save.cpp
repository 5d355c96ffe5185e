// Times checkpoint saves against a plain write and sync of the same bytes to one file per rank.
//
//   [mpirun -n N] checkpoint_save FOLDER [GiB for each rank] [rounds]
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <numeric>

#include "base/clock.h"
#include "base/units.h"
#include "checkpoint/writer.h"
#include "io/file.h"
#include "parallel/world.h"

namespace {

using namespace weft;
namespace fs = std::filesystem;

constexpr int64_t rows = 4096;  // The rows of each tensor on each rank, which make 32 MiB.
constexpr int64_t cols = 2048;

double seconds_of(World& world, const std::function<void()>& work) {
  world.barrier();
  const auto start = std::chrono::steady_clock::now();
  work();
  world.barrier();
  return seconds_since(start);
}

double best(const std::vector<double>& times) {
  return *std::min_element(times.begin(), times.end());
}

void write_plainly(const fs::path& path, const Tensor& values) {
  File file(path, File::Mode::create);
  file.write(0, bytes_of(values.as<float>(), values.size()));
  file.sync();
}

void measure(World& world, const fs::path& folder, int64_t count, int rounds) {
  Device device({.node_rank = world.node_rank(), .node_ranks = world.node_size()});
  const Buffer host = device.arena(Space::host).allocate(DType::fp32, count * rows, cols);
  const Buffer values = device.arena(Space::device).allocate(DType::fp32, count * rows, cols);
  std::iota(host.as<uint32_t>(), host.as<uint32_t>() + host.size(), 0);
  device.compute().transfer(host, values);
  std::vector<NamedTensor> tensors;
  std::vector<Segment> segments;
  for (int64_t index = 0; index < count; ++index) {
    tensors.push_back({fmt::format("model/{}", index), {world.size() * rows, cols}});
    segments.push_back({tensors.back(),
                        {world.rank() * rows, 0, rows, cols},
                        values.row_range(index * rows, rows)});
  }

  const RunLock run(world, folder);
  CheckpointWriter waiting(world, device, run, {.async = false}, tensors);
  CheckpointWriter background(world, device, run, {.async = true}, tensors);
  background.reserve(segments);
  const auto measure_save = [&](const std::function<void()>& save) {
    const double seconds = seconds_of(world, save);
    if (world.rank() == 0) fs::remove_all(folder / "checkpoints");
    return seconds;
  };
  std::vector<double> plain, synchronous, asynchronous, stall;
  const fs::path file = folder / fmt::format("plain-{}", world.rank());
  // The order of the methods rotates each round, because a disk is faster after it has been idle.
  for (int turn = 0; turn < 3 * rounds; ++turn) {
    const int kind = (turn + turn / 3) % 3;
    if (kind == 0) {
      plain.push_back(seconds_of(world, [&] { write_plainly(file, host); }));
      fs::remove(file);
    } else if (kind == 1) {
      synchronous.push_back(measure_save([&] { waiting.save({}, segments); }));
    } else {
      asynchronous.push_back(measure_save([&] {
        stall.push_back(background.save({}, segments));
        background.finish();
      }));
    }
  }

  if (world.rank() != 0) return;
  const int64_t bytes = values.bytes() * world.size();
  fmt::print("{} from {} on {}, best of {}\n", format_bytes(bytes),
             format_count(world.size(), "rank"), device.name(), format_count(rounds, "round"));
  const auto print = [&](std::string_view name, const std::vector<double>& times) {
    fmt::print("{:22}{:7.2f} s {:6.2f} GB/s {:6.2f} of plain\n", name, best(times),
               static_cast<double>(bytes) / best(times) / 1e9, best(plain) / best(times));
  };
  print("plain write and sync", plain);
  print("synchronous save", synchronous);
  print("asynchronous save", asynchronous);
  fmt::print("{:22}{:7.2f} s\n", "  of which a stall", best(stall));
}

}  // namespace

int main(int argc, char** argv) {
  World world;
  const double gibibytes = argc > 2 ? std::strtod(argv[2], nullptr) : 1;
  const int64_t rounds = argc > 3 ? std::strtol(argv[3], nullptr, 10) : 5;
  try {
    if (argc < 2 || argc > 4 || !(gibibytes > 0) || rounds < 1) {
      refuse("usage: checkpoint_save FOLDER [GiB for each rank] [rounds]");
    }
    const fs::path folder = fs::path(argv[1]) / world.broadcast(unique_token());
    measure(world, folder, std::llround(std::ceil(gibibytes * 32)), narrow(rounds));
    if (world.rank() == 0) fs::remove_all(folder);
  } catch (const Error& error) {
    world.abort(error);
  }
}
