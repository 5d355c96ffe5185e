weft_library(cli COLD EXCEPT main.cpp
  PUBLIC weft_generate weft_plan
  PRIVATE Boost::program_options)

# The report's page is compiled in, so that the executable needs no other file.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/page.html report/page.js)
file(READ report/page.js report_script)
file(READ report/page.html report_html)
string(CONFIGURE "${report_html}" report_html @ONLY)
configure_file(report/page.h.in report_page.h @ONLY)
target_include_directories(weft_cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_executable(weft main.cpp)
target_link_libraries(weft PRIVATE weft_cli)
target_compile_definitions(weft PRIVATE WEFT_VERSION="${PROJECT_VERSION}")
install(TARGETS weft)
