weft_tests(optim SOURCES optimizer_test.cpp LIBRARIES weft_optim)
