#include <string_view>

#include "tests/kernels/support.h"

namespace {

weft::Device* the_device = nullptr;

}  // namespace

weft::Device& weft::testing::device() { return *the_device; }

int main(int argc, char** argv) {
  const bool atomics = argc > 1 && std::string_view(argv[1]) == "--atomics";
  weft::Device device({.deterministic = !atomics});
  the_device = &device;
  return atomics ? run_test_cases(argc - 1, argv + 1) : run_test_cases(argc, argv);
}
