weft_tests(data SOURCES deal_test.cpp order_test.cpp preparing_test.cpp sources_test.cpp
           text_test.cpp
           LIBRARIES weft_data ZLIB::ZLIB weft::zstd)

add_executable(labelled_samples labelled_samples.cpp)
target_link_libraries(labelled_samples PRIVATE weft_data)
