weft_tests(families SOURCES families_test.cpp LIBRARIES weft_families)
