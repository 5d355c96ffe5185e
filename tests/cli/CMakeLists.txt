weft_tests(cli SOURCES deck_test.cpp output_test.cpp LIBRARIES weft_cli)
