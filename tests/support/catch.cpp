#define CATCH_CONFIG_RUNNER
#include "tests/support/catch.h"

int run_test_cases(int argc, char** argv) { return Catch::Session().run(argc, argv); }
