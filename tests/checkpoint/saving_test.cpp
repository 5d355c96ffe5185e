#include <hdf5.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>

#include "checkpoint/extents.h"
#include "kernels/convert.h"
#include "tests/checkpoint/fixtures.h"

using namespace weft;
using namespace weft::testing;
namespace fs = std::filesystem;
using Names = std::vector<std::string>;

namespace {

/// Reads through HDF5's virtual datasets, as h5py does, and shares no code with weft's reader.
class PlainHdf5 final : public TensorSource {
 public:
  PlainHdf5(const fs::path& index, std::vector<NamedTensor> tensors)
      : file_(H5Fopen(index.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT)), tensors_(std::move(tensors)) {}
  ~PlainHdf5() override { H5Fclose(file_); }

  std::vector<NamedTensor> tensors() const override { return tensors_; }
  void read(const std::string& name, const Box&, const Tensor& out) override {
    const hid_t dataset = H5Dopen2(file_, name.c_str(), H5P_DEFAULT);
    H5Dread(dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, out.data);
    H5Dclose(dataset);
  }

 private:
  hid_t file_;
  std::vector<NamedTensor> tensors_;
};

/// While it lives, this process's writes fail beyond an offset, as on a disk that is full.
class WriteLimit {
 public:
  WriteLimit(bool applies, rlim_t bytes) {
    std::signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    if (applies) setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~WriteLimit() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

}  // namespace

TEST_CASE("any layout saves the same bytes, in bounded shards") {
  TestRun whole;
  {
    CheckpointWriter writer(world(), device(), *whole.lock, whole.options, small_tensors());
    writer.save(state_at(4), Shares(small_tensors(), 4, 0, 1).segments);
    writer.finish();
  }
  TestRun run;
  run.options.async = GENERATE(false, true);
  const unsigned seed = GENERATE(1, 2, 3);
  CheckpointWriter writer(world(), device(), *run.lock, run.options, small_tensors());
  Shares shares(small_tensors(), 4, seed, world().size());
  writer.save(state_at(4), shares.segments);
  shares.overwrite();
  const std::vector<SaveReport> reports = writer.finish();

  Checkpoint checkpoint(run.folder(4));
  CHECK(checkpoint.state() == state_at(4));
  CHECK(checkpoint.tensors() == small_tensors());
  CHECK(wrong_values(checkpoint, 4) == 0);
  CHECK(checkpoint.shard_count() == 6);
  int64_t bytes = 0;
  for (const fs::path& file : fs::directory_iterator(run.folder(4))) {
    CAPTURE(file);
    CHECK((bytes_in(file) == bytes_in(whole.folder(4) / file.filename())));
    if (file.filename() != "index.h5") CHECK(fs::file_size(file) <= 16384);
    bytes += static_cast<int64_t>(fs::file_size(file));
  }
  REQUIRE(reports.size() == 1);
  CHECK(reports[0].folder == run.folder(4));
  CHECK(reports[0].bytes == bytes);
  CHECK(checkpoint.file_bytes() == bytes);
}

TEST_CASE("HDF5 itself reads whole tensors from a checkpoint that was moved") {
  TestRun run(GENERATE(as<std::string>(), "run", "a:b %b", std::string(250, 'x')));
  run.options.shard_bytes = GENERATE(int64_t{4096}, int64_t{1} << 40);
  run.save(1);
  const fs::path moved = run.dir.parent_path() / "moved";
  on_first_rank([&] { fs::rename(run.folder(1), moved); });
  PlainHdf5 plain(moved / "index.h5", small_tensors());
  CHECK(wrong_values(plain, 1) == 0);
}

TEST_CASE("tensors of any number, shape and prefix come back, also through HDF5") {
  // The mappings take several heaps. 1,021 names fill all leaves of a group's B-tree, and one more
  // tensor makes the leaves larger.
  const int64_t count = GENERATE(1021, 1022);
  std::vector<NamedTensor> tensors{{"adapter/a/b/scalar", {}}, {"frozen/empty", {0, 3}}};
  for (int64_t number = 0; number < count; ++number) {
    tensors.push_back({fmt::format("router/{}.bias", number), {1 + number % 3, 2, 7}});
  }
  CheckpointState state = state_at(1);
  state.records = {{"origin", "a\nb"}, {"history/of it", std::string(100000, 'x')}};
  TestRun run;
  CheckpointWriter writer(world(), device(), *run.lock, run.options, tensors);
  writer.save(state, Shares(tensors, 1, 1, world().size()).segments);
  writer.finish();

  Checkpoint checkpoint(run.folder(1));
  CHECK(checkpoint.state() == state);
  CHECK(checkpoint.tensors() == tensors);
  CHECK(wrong_values(checkpoint, 1) == 0);
  PlainHdf5 plain(run.folder(1) / "index.h5", tensors);
  CHECK(wrong_values(plain, 1) == 0);
}

TEST_CASE("16-bit values are saved as fp32") {
  const NamedTensor tensor{"frozen/w", {2, 2}};
  std::vector<float> values{1, -2, 0.5, 96};
  const Tensor wide = Tensor::over(values.data(), DType::fp32, 2, 2);
  const Space space = GENERATE(Space::host, Space::device);
  const Buffer staged = device().arena(Space::host).allocate(DType::bf16, 2, 2);
  const Buffer owned = device().arena(space).allocate(DType::bf16, 2, 2);
  host::convert(wide, staged);
  device().compute().transfer(staged, owned);
  std::vector<Segment> segments;
  if (world().rank() == world().size() - 1)
    segments.push_back({tensor, {0, 0, 2, 2}, owned, space});
  TestRun run;
  run.options.async = GENERATE(false, true);
  CheckpointWriter writer(world(), device(), *run.lock, run.options, {tensor});
  writer.save(state_at(1), segments);
  writer.finish();

  const std::vector<float> saved = std::exchange(values, std::vector<float>(4));
  Checkpoint(run.folder(1))
      .read(tensor.name, {0, 0, 2, 2}, Tensor::over(values.data(), DType::fp32, 2, 2));
  CHECK(values == saved);
}

TEST_CASE("1,024 ranks save 70B parameters in few files, with large writes of their own pages") {
  using namespace checkpoint;
  constexpr int ranks = 1024;
  Index index{
      .layout = layout_for({{"model/all", {3, 70'553'706'496}}}, CheckpointOptions().shard_bytes)};
  const Partition& shards = index.layout.shards();
  index.headers.bytes.assign(shards.count(), 1856);
  CHECK(shards.count() == 25);

  const Extents extents(index, ranks);
  std::vector<std::pair<int64_t, int64_t>> writes;
  int64_t most_of_a_rank = 0;
  bool shares_a_page = false;
  for (int rank = 0; rank < ranks; ++rank) {
    int64_t values = 0;
    for (int64_t round = 0; round < extents.rounds(); ++round) {
      const Range range = extents.of(rank, round);
      if (range.count == 0) continue;
      const bool follows_header = range.first % shards.length == 0;
      const int64_t offset = index.byte_offset(range.first / shards.length, range.first);
      shares_a_page |= follows_header ? rank != 0 : offset % largest_page_bytes != 0;
      writes.emplace_back(range.first, range.end());
      values += range.count;
    }
    most_of_a_rank = std::max(most_of_a_rank, values);
  }
  CHECK_FALSE(shares_a_page);
  CHECK(most_of_a_rank < shards.total / ranks * 101 / 100);
  CHECK(shards.total * value_bytes / std::ssize(writes) > 4'000'000);
  std::ranges::sort(writes);
  CHECK(writes.front().first == 0);
  CHECK(writes.back().second == shards.total);
  CHECK(std::ranges::adjacent_find(writes, [](auto a, auto b) { return a.second != b.first; }) ==
        writes.end());
}

TEST_CASE("a checkpoint is pruned only once its readers have closed it") {
  TestRun run;
  run.options.keep = 1;
  run.save(1);
  {
    const std::shared_ptr<Checkpoint> reader = open_checkpoint(run.dir);
    run.save(2);
    run.save(3);
    CHECK(run.entries() == Names{"step-00000001", "step-00000003"});
    CHECK(wrong_values(*reader, 1) == 0);
  }
  run.save(4);
  CHECK(run.entries() == Names{"step-00000004"});
}

TEST_CASE("a reader outlives the removal of its folder, which is no damage to a later one") {
  TestRun run;
  run.save(1);
  Checkpoint reader(run.folder(1));
  on_first_rank([&] { fs::remove_all(run.folder(1)); });
  CHECK(wrong_values(reader, 1) == 0);
  CHECK_THROWS_WITH(Checkpoint(run.folder(1)), ContainsSubstring("was removed"));
}

TEST_CASE("tensors larger than a checksum block and the staging buffer come back") {
  const std::vector<NamedTensor> tensors{{"model/wide", {2, 1200007}},
                                         {"model/tall", {1500, 1001}}};
  TestRun run;
  run.options = {.shard_bytes = 7000001, .async = GENERATE(false, true)};
  const Shares shares(tensors, 1, 5, GENERATE(1, world().size()));
  CheckpointWriter writer(world(), device(), *run.lock, run.options, tensors);
  const int64_t live = device().arena(Space::host).live_bytes();
  writer.save(state_at(1), shares.segments);
  while (writer.poll().empty()) continue;

  const int64_t planned = CheckpointWriter::host_bytes(
      run.options, shares.segments, 4 * (tensors[0].size() + tensors[1].size()), world().size());
  CHECK(device().arena(Space::host).live_bytes() - live == round_up(planned, Arena::alignment));
  if (!run.options.async) CHECK(planned <= 12 << 20);
  const std::shared_ptr<Checkpoint> checkpoint = run.resume();
  CHECK(wrong_values(*checkpoint, 1) == 0);

  std::vector<float> values(10, -1);
  tensors_under(checkpoint)->read("tall", {1498, 999, 2, 2}, {values.data(), DType::fp32, 2, 2, 5});
  CHECK(values[0] == known_value(tensors[1], 1498, 999, 1));
  CHECK(values[2] == -1);
  CHECK(values[6] == known_value(tensors[1], 1499, 1000, 1));

  // Only the last rank verifies the end of the data.
  const fs::path last = run.folder(1) / "shard-00003.h5";
  on_first_rank([&] { flip_byte(last, static_cast<int64_t>(fs::file_size(last)) - 1); });
  CHECK_THROWS_WITH(run.resume(), ContainsSubstring("model/tall"));
}

TEST_CASE("a gap or an overlap is an error, even where the areas add up") {
  const NamedTensor tensor{"model/w", {4, 4}};
  const Box second = GENERATE(Box{2, 0, 1, 4}, Box{1, 0, 3, 4}, Box{1, 0, 2, 4}, Box{0, 2, 4, 2});
  TestRun run;
  Shares shares;
  if (world().rank() == 0) shares.add(tensor, {0, 0, 2, 4}, 1);
  if (world().rank() == world().size() - 1) shares.add(tensor, second, 1);
  CheckpointWriter writer(world(), device(), *run.lock, run.options, {tensor});
  CHECK_THROWS_WITH(writer.save(state_at(1), shares.segments),
                    ContainsSubstring("model/w exactly once"));
  CHECK(list_checkpoints(run.dir).empty());
}

TEST_CASE("the newest checkpoints stay, with milestones and those kept for good") {
  TestRun run;
  run.options.keep = 2;
  run.options.keep_every = 4;
  on_first_rank([&] { fs::create_directories(run.dir / "checkpoints/step-00000001.copy"); });
  for (int64_t step = 1; step <= 7; ++step) run.save(step, step == 2);
  run.save(7);
  CHECK(run.entries() == Names{"step-00000001.copy", "step-00000002", "step-00000004",
                               "step-00000006", "step-00000007"});
}

TEST_CASE("a save waits for the one before, and a writer for its last one") {
  TestRun run;
  {
    CheckpointWriter writer(world(), device(), *run.lock, run.options, small_tensors());
    for (const int64_t step : {1, 2, 3}) {
      writer.save(state_at(step), Shares(small_tensors(), step, 1, world().size()).segments);
    }
  }
  CHECK(run.entries() == Names{"step-00000001", "step-00000002", "step-00000003"});
  CHECK(wrong_values(*run.resume(), 3) == 0);
}

TEST_CASE("a write that fails on one rank fails on all, and the only checkpoint stays") {
  TestRun run;
  run.options.keep = 1;
  run.save(1);
  run.options.async = GENERATE(false, true);
  {
    // Rank 0 fails as it reserves the space, and the last rank as it writes the only extent that
    // is not the first page of the shard.
    run.options.shard_bytes = 1 << 20;
    const WriteLimit limit(world().rank() == GENERATE(0, world().size() - 1), 8192);
    CHECK_THROWS_WITH(run.save(2),
                      ContainsSubstring("step 2 failed") && ContainsSubstring("File too large"));
  }
  CHECK(run.entries() == Names{"step-00000001"});
  run.save(2);
  CHECK(run.entries() == Names{"step-00000002"});
}

// This test is hidden because it needs 5 GiB of memory. Run it with `checkpoint_tests [large]`.
TEST_CASE("one rank saves and loads a tensor of 2.5 GiB", "[.large]") {
  const std::vector<NamedTensor> tensors{{"model/huge", {40960, 16384}}};
  TestRun run;
  run.options = {.async = GENERATE(false, true)};
  {
    CheckpointWriter writer(world(), device(), *run.lock, run.options, tensors);
    writer.save(state_at(1), Shares(tensors, 1, 0, 1).segments);
    writer.finish();
  }
  const std::shared_ptr<Checkpoint> checkpoint = run.resume();
  if (world().rank() == 0) CHECK(wrong_values(*checkpoint, 1) == 0);
}
