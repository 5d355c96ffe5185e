weft_tests(deck SOURCES deck_test.cpp LIBRARIES weft_cli)
