weft_tests(memory SOURCES chunk_plan_test.cpp LIBRARIES weft_memory)
