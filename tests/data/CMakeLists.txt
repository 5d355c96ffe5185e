weft_tests(data SOURCES order_test.cpp sources_test.cpp text_test.cpp
           LIBRARIES weft_data ZLIB::ZLIB weft::zstd)
