// Tokenising in pieces, and the samples that are held out.
#include <set>

#include "io/text_file.h"
#include "tests/data/corpus.h"

namespace weft::testing {
namespace {

/// Files of over a megabyte, which are tokenised in pieces of 300 kB.
struct Pieces : Corpus {
  Pieces() { options.tokenizer = "bytes"; }

  /// A field that is not used makes the rows large, and still quick to tokenise.
  static std::string rows(const char* separator) {
    std::string text;
    for (int row = 0; row < 600; ++row) {
      text += fmt::format(R"({}{{"prompt": "{}", "completion": "]\"}}", "z": "{}"}})",
                          row == 0 ? "" : separator, row, std::string(2000, 'z'));
    }
    return text;
  }

  std::vector<std::string> cache_files() const {
    std::vector<std::string> files;
    for (const auto& entry : std::filesystem::directory_iterator(options.cache_folder)) {
      files.push_back(read_file_bytes(entry.path(), 1 << 24));
    }
    return files;
  }

  PrepareOptions how{.threads = 2, .piece_bytes = 300'000};
};

TEST_CASE_METHOD(Pieces, "a stopped preparation goes on from its pieces, to the same cache file") {
  folder.write("lines.jsonl", "\uFEFF" + rows("\r\n"));
  folder.write("array.json", "[" + rows(",\n") + "]");
  folder.write("text.txt", rows("\n"));
  const std::string name = GENERATE("lines.jsonl", "array.json", "text.txt");
  options.train = {path(name)};
  prepare_data(options);
  const std::vector<std::string> whole = cache_files();
  std::filesystem::remove_all(options.cache_folder);

  how.should_stop = [&] { return path_exists(options.cache_folder) && !cache_files().empty(); };
  CHECK_THROWS_WITH(prepare_data(options, how), ContainsSubstring("stopped"));
  std::string log;
  how.should_stop = {};
  how.log = [&](const std::string& line) { log += line; };
  prepare_data(options, how);
  CHECK_THAT(log, ContainsSubstring("% is done"));
  CHECK((cache_files() == whole));
}

TEST_CASE_METHOD(Pieces, "a piece may begin and end inside the files of a group") {
  for (int file = 100; file < 400; ++file) {
    folder.write(fmt::format("t/{}.jsonl", file),
                 fmt::format("{{\"text\": \"{0}\"}}\n{{\"text\": \"-{0}\"}}\n", file));
  }
  options.train = {path("t")};
  prepare_data(options);
  const std::string whole = TrainingStream(options, {}).sources()[0].fingerprint;
  std::filesystem::remove_all(options.cache_folder);
  how.piece_bytes = 40;
  prepare_data(options, how);
  CHECK(TrainingStream(options, {}).sources()[0].fingerprint == whole);
}

TEST_CASE_METHOD(Pieces, "a bad row in a late piece is named by its line, and no piece is kept") {
  create_folder(options.cache_folder);
  options.train = {folder.write("a.jsonl", rows("\r\n") + "\n\n{\"prompt\": 1}")};
  CHECK_THAT(refusal_of([&] { prepare_data(options, how); }), ContainsSubstring("a.jsonl:602: "));
  options.train = {folder.write("a.json", "[\n" + rows(",\n") + ",\n{\n\"prompt\": 1}]")};
  CHECK_THAT(refusal_of([&] { prepare_data(options, how); }), ContainsSubstring("a.json:602: "));
  CHECK(cache_files().empty());
}

TEST_CASE("every sample is either held out or kept, and the kept ones stay in order") {
  for (int64_t among = 2; among < 30; ++among) {
    for (int64_t count = 1; count < among; ++count) {
      const HeldOut held_out{among, count};
      std::set<int64_t> held;
      for (int64_t n = 0; n < count; ++n) held.insert(held_out.held(n));
      std::vector<int64_t> kept;
      std::vector<int64_t> others;
      for (int64_t n = 0; n <= among - count; ++n) kept.push_back(held_out.kept(n));
      for (int64_t sample = 0; sample <= among; ++sample) {
        if (!held.contains(sample)) others.push_back(sample);
      }
      REQUIRE(kept == others);
    }
  }
}

}  // namespace
}  // namespace weft::testing
