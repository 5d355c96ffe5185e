weft_tests(mesh SOURCES arithmetic_test.cpp LIBRARIES weft_parallel)
weft_tests(parallel SOURCES ranks_test.cpp LIBRARIES weft_parallel OWN_MAIN RANKS 4)
