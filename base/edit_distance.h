// Suggestions for misspelt names.
#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

namespace weft {

/// The fewest insertions, deletions and replacements that turn `from` into `to`.
inline size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t at = 0; at < to.size(); ++at) {
      const size_t replaced = diagonal + (letter == to[at] ? 0 : 1);
      diagonal = row[at + 1];
      row[at + 1] = std::min({replaced, diagonal + 1, row[at] + 1});
    }
  }
  return row.back();
}

/// Whether `word` is so close to `meant` that it is most likely a typo.
inline bool is_misspelling(std::string_view word, std::string_view meant) {
  constexpr size_t longest_name = 64;
  return edit_distance(word.substr(0, longest_name), meant) <= 2;
}

/// The first of the candidates that are closest to `word`; empty if there are none.
inline std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  constexpr size_t longest_compared = 256;
  std::string best;
  size_t least = std::string::npos;
  for (const std::string& candidate : candidates) {
    const size_t distance = edit_distance(word.substr(0, longest_compared),
                                          std::string_view(candidate).substr(0, longest_compared));
    if (distance < least) {
      least = distance;
      best = candidate;
    }
  }
  return best;
}

}  // namespace weft
