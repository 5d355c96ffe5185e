#include "io/anchor_path.h"

#include <cstdlib>
#include <string>

#include "io/file.h"

namespace weft {

namespace fs = std::filesystem;

fs::path anchor_path(std::string_view text, const fs::path& base) {
  std::string typed(text);
  if (typed == "~" || typed.starts_with("~/")) {
    const char* home = std::getenv("HOME");
    if (home == nullptr) refuse("HOME is not set, so ~ means nothing. Write the path out");
    typed.replace(0, 1, home);
  }
  if (typed.starts_with('~') && !name_is_taken(base / *fs::path(typed).begin())) {
    refuse("only ~/ is replaced here, and not another user's home. Write the path out");
  }
  fs::path anchored;
  for (const fs::path& part : base / typed) {
    if (part == "..") {
      // After a link, ".." leads to the parent of its target.
      std::error_code error;
      const fs::path real = fs::is_symlink(anchored, error) ? fs::canonical(anchored, error) : "";
      anchored = (real.empty() ? anchored : real).parent_path();
    } else if (part != "." && !part.empty()) {
      anchored /= part;
      if (part.string().find('$') != std::string::npos && !name_is_taken(anchored)) {
        refuse("variables are not replaced here. Write the path out");
      }
    }
  }
  return anchored;
}

}  // namespace weft
