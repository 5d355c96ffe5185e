weft_tests(hub SOURCES broken_files_test.cpp folder_test.cpp LIBRARIES weft_hub)

# scripts/fuzz links this. It is compiled here so that it keeps up with the readers.
add_library(fuzz_weight_file OBJECT fuzz_weight_file.cpp)
target_link_libraries(fuzz_weight_file PRIVATE weft_hub)
