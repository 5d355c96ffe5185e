weft_tests(schedule SOURCES schedule_test.cpp LIBRARIES weft_engine)
weft_tests(expert_trunk SOURCES expert_trunk_test.cpp LIBRARIES weft_train weft_four_ranks
           OWN_MAIN RANKS 4)
weft_tests(start_up SOURCES start_up_test.cpp LIBRARIES weft_train weft_four_ranks OWN_MAIN RANKS 4)
weft_tests(objective SOURCES objective_test.cpp LIBRARIES weft_train weft_four_ranks
           OWN_MAIN RANKS 4)
weft_tests(saved_state SOURCES saved_state_test.cpp LIBRARIES weft_engine)
weft_tests(block SOURCES block_test.cpp LIBRARIES weft_engine)
weft_tests(rounds SOURCES rounds_test.cpp LIBRARIES weft_engine)
