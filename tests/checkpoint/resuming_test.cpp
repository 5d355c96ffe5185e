#include <thread>

#include "checkpoint/changes.h"
#include "checkpoint/index.h"
#include "checkpoint/open_model.h"
#include "tests/checkpoint/fixtures.h"

using namespace weft;
using namespace weft::testing;
using namespace std::chrono_literals;
namespace fs = std::filesystem;
using Names = std::vector<std::string>;

namespace {

void edit_index(const fs::path& folder, const std::function<void(checkpoint::Index&)>& edit) {
  on_first_rank([&] {
    checkpoint::Index index = checkpoint::read_index(File(folder / "index.h5"));
    edit(index);
    std::ofstream(folder / "index.h5", std::ios::binary) << checkpoint::encode_index(index);
  });
}

bool passes_check(const fs::path& folder) {
  try {
    Checkpoint(folder).verify();
    return true;
  } catch (const DamagedCheckpoint&) {
    return false;
  }
}

}  // namespace

TEST_CASE("a flipped bit is found wherever it lies") {
  TestRun run;
  run.save(1);
  on_first_rank([&] {
    for (const fs::path& file : fs::directory_iterator(run.folder(1))) {
      const auto bytes = static_cast<int64_t>(fs::file_size(file));
      // The offsets are dense at the start, where the seal and the headers are.
      for (int64_t offset = 0; offset < bytes; offset += 1 + offset / 8) {
        CAPTURE(file, offset);
        flip_byte(file, offset);
        CHECK_FALSE(passes_check(run.folder(1)));
        flip_byte(file, offset);
      }
    }
  });
  CHECK(passes_check(run.folder(1)));

  on_first_rank([&] { flip_byte(run.folder(1) / "shard-00001.h5", 9000); });
  Checkpoint unchecked(run.folder(1));
  CHECK_THROWS_AS(wrong_values(unchecked, 1), DamagedCheckpoint);
  CHECK_THROWS_WITH(open_verified(world(), run.dir), ContainsSubstring("fails its checksum"));
}

TEST_CASE("a resume passes over a damaged checkpoint, and keeps it") {
  TestRun run;
  CHECK(run.resume() == nullptr);
  const std::string file = GENERATE("shard-00003.h5", "index.h5");
  const int harm = GENERATE(0, 1, 2, 3);
  run.save(1);
  for (int round = 0; round < 2; ++round) {
    run.save(2);
    on_first_rank([&] {
      const fs::path path = run.folder(2) / file;
      if (harm == 0) fs::remove(path);
      if (harm == 1) fs::resize_file(path, 0);
      if (harm == 2) fs::resize_file(path, fs::file_size(path) - 1);
      if (harm == 3) flip_byte(path, 3000);
      fs::copy(run.folder(1), unpublished_name(run.folder(3)));
    });
    CHECK(run.resume()->state() == state_at(1));
  }
  CHECK(run.entries() ==
        Names{"damaged-step-00000002", "damaged-step-00000002-2", "step-00000001"});
  CHECK(run.warnings.size() == (world().rank() == 0 ? 2 : 0));
}

TEST_CASE("a run whose checkpoints are all damaged never starts afresh") {
  TestRun run;
  run.save(1);
  run.save(2);
  on_first_rank([&] { fs::remove(run.folder(1) / "index.h5"); });
  on_first_rank([&] { flip_byte(run.folder(2) / "shard-00002.h5", 5000); });
  CHECK_THROWS_WITH(run.resume(), ContainsSubstring("every checkpoint"));
  CHECK(run.entries() == Names{"step-00000001", "step-00000002"});
  on_first_rank([&] {
    for (const int64_t step : {1, 2}) set_aside(run.folder(step));
  });
  CHECK_THROWS_WITH(run.resume(), ContainsSubstring("every checkpoint"));
}

TEST_CASE("a newer format is refused by name, and not taken for damage") {
  TestRun run;
  run.save(1);
  run.save(2);
  edit_index(run.folder(2), [](checkpoint::Index& index) { index.state.format_version = 12; });
  CHECK_THROWS_WITH(run.resume(), ContainsSubstring("format version 12"));
  CHECK(run.entries() == Names{"step-00000001", "step-00000002"});
}

TEST_CASE("a feature that this weft lacks is refused by name, and not taken for damage") {
  TestRun run;
  run.save(1);
  edit_index(run.folder(1), [](checkpoint::Index& index) {
    index.state.required["teleport"] = "weights from afar";
  });
  CHECK_THROWS_WITH(run.resume(), ContainsSubstring("'teleport' (weights from afar)"));
  CHECK(run.entries() == Names{"step-00000001"});
}

TEST_CASE("an index that is sealed but does not add up is refused") {
  TestRun run;
  run.save(1);
  const int harm = GENERATE(0, 1, 2, 3, 4);
  edit_index(run.folder(1), [&](checkpoint::Index& index) {
    if (harm == 0) index.block_checksums.clear();
    if (harm == 1) index.headers.bytes[0] = -8;
    if (harm == 2) index.headers.checksums.pop_back();
    if (harm == 3) index.state.step = -1;
    if (harm == 4) index.layout = {{{"model/w", {int64_t{1} << 51}}}, int64_t{1} << 51, 1};
  });
  CHECK_THROWS_WITH(Checkpoint(run.folder(1)), ContainsSubstring("is malformed"));
}

TEST_CASE("a checkpoint or its run opens as a model") {
  TestRun run;
  on_first_rank([&] { std::ofstream(run.dir / "deck.ini") << "\n"; });
  CHECK_THROWS_WITH(open_model(run.dir), ContainsSubstring("has no checkpoint"));
  run.save(9);
  run.save(10);
  const ModelFiles model = open_model(run.dir);
  CHECK(model.origin == run.folder(10));
  CHECK(model.config == state_at(10).config);
  CHECK(model.side_files == state_at(10).side_files);
  CHECK(model.weights->tensors() == std::vector<NamedTensor>{{"embed.weight", {259, 24}},
                                                             {"head.bias", {2}},
                                                             {"stack", {5, 7, 131}}});
  CHECK(open_model(run.folder(9)).origin == run.folder(9));
  CHECK_THROWS_WITH(open_model(run.dir, "fp16"), ContainsSubstring("no variant 'fp16'"));
  edit_index(run.folder(9), [](checkpoint::Index& index) { index.state.side_files["../x"] = "x"; });
  CHECK_THROWS_WITH(open_model(run.folder(9)), ContainsSubstring("'../x'"));
}

TEST_CASE("one job at a time holds a run folder") {
  TestRun run;
  CHECK_THROWS_WITH(RunLock(world(), run.dir, 50ms), ContainsSubstring("another job (process"));
  run.save(1);
  run.lock.reset();
  CHECK_NOTHROW(run.lock.emplace(world(), run.dir, 50ms));
}

TEST_CASE("where flock does not reach across nodes, a signature stands in") {
  TestRun run;
  const auto sign_from_afar = [&](int64_t beat) {
    std::fstream(run.dir / ".lock") << "far-node 4242 its-boot its-token " << beat << "\n";
  };
  SECTION("a job that has been taken over writes no more") {
    on_first_rank([&] { sign_from_afar(0); });
    CHECK_THROWS_WITH(run.save(1), ContainsSubstring("taken over"));
    CHECK(list_checkpoints(run.dir).empty());
  }
  run.lock.reset();
  on_first_rank([&] { sign_from_afar(0); });
  SECTION("a silent job loses the folder") {
    run.lock.emplace(world(), run.dir, 50ms);
    CHECK_NOTHROW(run.save(1));
  }
  SECTION("a living job keeps it") {
    const std::jthread far_job([&](const std::stop_token& stop) {
      for (int64_t beat = 1; !stop.stop_requested(); ++beat) {
        sign_from_afar(beat);
        std::this_thread::sleep_for(10ms);
      }
    });
    CHECK_THROWS_WITH(RunLock(world(), run.dir, 500ms), ContainsSubstring("4242 on far-node"));
  }
}

TEST_CASE("a change is refused unless its key is allowed") {
  const ResultSettings saved{
      {"optimizer.lr", "0.001"}, {"data.eos", ""}, {"data.train", ""}, {"data.train a", "9"}};
  CHECK(permitted_changes(saved, saved, {"optimizer.lr"}).empty());

  const ResultSettings now{
      {"optimizer.lr", "0.002"}, {"data.eos", "x"}, {"data.train", ""}, {"data.train b", "9"}};
  CHECK_THROWS_WITH(permitted_changes(saved, now, {"data.eos", "optimizer"}),
                    ContainsSubstring("optimizer.lr: 0.001 -> 0.002") &&
                        ContainsSubstring("--run.allow-change=data.train") &&
                        !ContainsSubstring("data.eos"));
  CHECK(permitted_changes(saved, now, {"data.eos", "data.train", "optimizer.lr"}) ==
        Names{"data.eos: (none) -> x", "data.train a: 9 -> (none)", "data.train b: (none) -> 9",
              "optimizer.lr: 0.001 -> 0.002"});

  ResultSettings later_release = saved;
  later_release["optimizer.new-key"] = "1";
  CHECK(permitted_changes(later_release, saved, {}).empty());
}
