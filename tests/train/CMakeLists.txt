weft_tests(schedule SOURCES schedule_test.cpp stopping_test.cpp LIBRARIES weft_schedule weft_stopping)
weft_tests(dry_run SOURCES dry_run_test.cpp LIBRARIES weft_train)
