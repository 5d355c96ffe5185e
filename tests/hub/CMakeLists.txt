weft_tests(hub SOURCES broken_files_test.cpp folder_test.cpp LIBRARIES weft_hub)
