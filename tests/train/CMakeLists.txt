weft_tests(schedule SOURCES schedule_test.cpp stopping_test.cpp LIBRARIES weft_schedule weft_stopping)
weft_tests(dry_run SOURCES dry_run_test.cpp LIBRARIES weft_plan)
weft_tests(plan SOURCES plan_test.cpp LIBRARIES weft_plan)
weft_tests(expert_trunk SOURCES expert_trunk_test.cpp LIBRARIES weft_train weft_four_ranks
           OWN_MAIN RANKS 4)

add_executable(first_logits first_logits.cpp)
target_link_libraries(first_logits PRIVATE weft_cli weft_train)
