// libFuzzer's entry, for scripts/fuzz. Each input becomes the file that WEFT_FUZZ_FILE names, in a
// model's folder, and must be read or refused.
#include <cstdlib>
#include <fstream>

#include "io/json_rows.h"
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
    weft::TextReader reader(file);
    for (std::string line; reader.read_line(line, 1 << 16) && reader.line_number() < 100;) {
      weft::parse_row(line, file, reader.line_number());
    }
  });
  return 0;
}
