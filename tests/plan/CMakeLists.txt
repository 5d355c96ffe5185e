weft_tests(dry_run SOURCES dry_run_test.cpp LIBRARIES weft_plan)
weft_tests(plan SOURCES plan_test.cpp LIBRARIES weft_plan)
