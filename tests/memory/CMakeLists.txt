weft_tests(memory SOURCES chunk_plan_test.cpp LIBRARIES weft_memory)
weft_tests(chunk_store SOURCES chunk_store_test.cpp LIBRARIES weft_optim weft_four_ranks
           OWN_MAIN RANKS 4)
