#include <algorithm>
#include <cmath>

#include "base/units.h"
#include "cli/run_history.h"
#include "io/file.h"
#include "io/log.h"
#include "kernels/device.h"
#include "tests/support/catch.h"
#include "tests/support/temporary_folder.h"
#include "train/output/progress.h"
#include "train/output/step_profile.h"

namespace weft {
namespace {

std::vector<std::string> lines_of(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

struct RunFolder {
  testing::TemporaryFolder folder;
  std::filesystem::path file = folder.path() / metrics_file_name;

  void log_steps(int64_t steps_done, int64_t last, double loss) const {
    MetricsLog log(folder.path(), steps_done);
    for (int64_t step = steps_done + 1; step <= last; ++step)
      log.append({{"step", step}, {"loss", loss}, {"resumed", step > 1 && step == steps_done + 1}});
  }
};

TEST_CASE_METHOD(RunFolder, "a metrics line is JSON whose floats read back exactly") {
  MetricsLog log(folder.path(), 0);
  log.append({{"step", 1},
              {"loss", 0.1 + 0.2},
              {"grad_norm", INFINITY},
              {"lr", 1e-5},
              {"tokens", int64_t{1} << 60},
              {"skipped", true}});
  CHECK(lines_of(file).at(0) ==
        R"({"step":1,"loss":0.30000000000000004,"grad_norm":null,"lr":1e-05,)"
        R"("tokens":1152921504606846976,"skipped":true})");
}

TEST_CASE_METHOD(RunFolder, "after a resume each step stands once") {
  log_steps(0, 5, 1);
  std::ofstream(file, std::ios::app) << R"({"step":6,"lo)";
  CHECK(read_history(folder.path()).damaged_lines == 0);

  const int64_t saved = GENERATE(0, 3, 5);
  log_steps(saved, 7, 2);
  const RunHistory history = read_history(folder.path());
  CHECK(lines_of(file).size() == 7);
  CHECK(history.damaged_lines == 0);
  CHECK(history.restarts == (saved == 0 ? std::vector<int64_t>{} : std::vector{saved + 1}));
  for (const Curve::Bin& bin : history.curves.at("loss").bins()) {
    CHECK(bin.value == (bin.step <= static_cast<double>(saved) ? 1 : 2));
  }
}

TEST_CASE_METHOD(RunFolder, "a line with a wrong step costs no other line") {
  const int64_t place = GENERATE(range(1, 7));
  const int64_t wrong = GENERATE(-1, 1, 2, 3, 4, 5, 6, 99);
  std::ofstream out(file);
  for (int64_t step = 1; step <= 6; ++step) {
    out << MetricsLine{{"step", step == place ? wrong : step}, {"place", step}} << '\n';
  }
  out.close();
  const MetricsLog log(folder.path(), 6);
  std::vector<int64_t> sound;
  for (const std::string& text : lines_of(file)) {
    if (const int64_t from = MetricsLine::parse(text)["place"]; from != place)
      sound.push_back(from);
  }
  CAPTURE(place, wrong, sound);
  CHECK(sound.size() == 5);
}

TEST_CASE("users' text cannot steer a terminal") {
  CHECK(escaped("\x1b[2J\r\x7f") == R"(\x1b[2J\x0d\x7f)");
  CHECK(escaped("caf\xc3\xa9\t\n\xc2\x9b") == "caf\xc3\xa9\t\n\\xc2\\x9b");
  CHECK(escaped("\xff\xe2\x80") == R"(\xff\xe2\x80)");
}

TEST_CASE("a full disk is an error that names the file") {
  File full("/dev/full", File::Mode::append);
  CHECK_THROWS_WITH(full.append("line\n"),
                    "cannot write /dev/full: No space left on device. The disk is full: free some "
                    "space, then run the same command again");
}

TEST_CASE("a curve of a million steps stays small, and keeps a spike of one") {
  Curve curve;
  for (int step = 1; step <= 1'000'000; ++step) curve.add(step, 0, step == 777'777 ? 9 : 1);
  CHECK(curve.bins().size() <= Curve::most_bins);
  double sum = 0;
  std::vector<double> spikes;
  for (const Curve::Bin& bin : curve.bins()) {
    sum += bin.value * static_cast<double>(bin.count);
    if (bin.most == 9) spikes.push_back(bin.step);
  }
  CHECK(sum == Approx(1'000'008).epsilon(1e-9));
  REQUIRE(spikes.size() == 1);
  CHECK(spikes[0] == Approx(777'777).margin(512));
}

TEST_CASE_METHOD(RunFolder, "a log gets few, plain lines of progress") {
  std::FILE* out = std::fopen(file.c_str(), "w");
  Progress progress(10, 1000, out);
  for (int64_t step = 11; step <= 1000; ++step) {
    MetricsLine line{{"step", step}, {"loss", 2.5}, {"tokens_per_s", 12345}};
    if (step == 500) line["valid_loss"] = 3;
    progress.step(line);
  }
  progress.note("saved");
  std::fclose(out);
  const std::vector<std::string> lines = lines_of(file);
  REQUIRE(lines.size() < 100);
  CHECK(lines.front() == "step   11/1000  loss 2.5000  12.3k tokens/s");
  CHECK(std::ranges::count_if(lines, [](const std::string& line) {
          return line.starts_with("step  500/1000") && line.ends_with("left  valid loss 3.0000");
        }) == 1);
  CHECK(lines[lines.size() - 2].starts_with("step 1000/1000"));
  CHECK(lines.back() == "saved");
}

TEST_CASE("a profile leaves out the first three steps only if another follows") {
  const auto table_after = [](const std::vector<double>& steps) {
    Device device({.dry = true});
    StepProfile profile(device.profile());
    for (const double seconds : steps) {
      profile.begin_step();
      profile.end_step(seconds);
    }
    return profile.take_table();
  };
  CHECK_THAT(table_after({9, 6, 6}), ContainsSubstring("means over 3 steps of 7.00 s"));
  CHECK_THAT(table_after({9, 6, 6, 1, 3}), ContainsSubstring("means over 2 steps of 2.00 s"));
}

TEST_CASE("figures for people round into the next unit") {
  CHECK(format_bytes(1023) == "1023 B");
  CHECK(format_bytes((1 << 20) - 1) == "1.00 MiB");
  CHECK(format_bytes(INT64_MAX) == "8.00 EiB");
  CHECK(format_count(int64_t{999'999}) == "1.00M");
  CHECK(format_count(int64_t{124'439'808}) == "124M");
  CHECK(format_count(1, "rank") == "1 rank");
  CHECK(format_count(1'050'257, "token") == "1,050,257 tokens");
  CHECK(format_duration(0.035) == "35.0 ms");
  CHECK(format_duration(59.99) == "1m 00s");
  CHECK(format_duration(7500) == "2h 05m");
}

}  // namespace
}  // namespace weft
