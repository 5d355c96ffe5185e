weft_tests(train SOURCES output_test.cpp stopping_test.cpp LIBRARIES weft_cli)

add_executable(first_logits first_logits.cpp)
target_link_libraries(first_logits PRIVATE weft_train)

add_executable(restore_check restore_check.cpp)
target_link_libraries(restore_check PRIVATE weft_train)
