// libFuzzer's entry, for scripts/fuzz. Each input becomes the file that WEFT_FUZZ_FILE names, in a
// model's folder, and must be read or refused.
#include <cstdlib>
#include <fstream>

#include "io/row_reader.h"
#include "tests/hub/read_corners.h"
#include "tests/support/refusal.h"

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  static const char* const name = std::getenv("WEFT_FUZZ_FILE");
  weft::expect(name != nullptr, "WEFT_FUZZ_FILE to be set");
  const std::filesystem::path file = name;
  std::filesystem::remove(file);  // ext4 would sync a file that is truncated and written again.
  std::ofstream(file, std::ios::binary).write(bytes, static_cast<std::streamsize>(size));
  weft::testing::refusal_of([&] {
    if (file.extension() != ".jsonl") return weft::testing::read_corners(file.parent_path());
    const std::vector<std::string> wanted = {"text", "label", "prompt", "messages"};
    const auto reader = weft::open_json_rows(file);
    for (weft::RowBlock block; reader->read({}, block);) {
      block.for_each(name, [&](std::string_view row, const weft::RowPlace& place) {
        weft::read_fields(row, wanted, place);
        return place.number < 100;
      });
    }
  });
  return 0;
}
