weft_library(cli
  SOURCES arguments.cpp deck.cpp deck_file.cpp help.cpp run_history.cpp
  PUBLIC weft_settings weft_metrics
  PRIVATE Boost::program_options nlohmann_json::nlohmann_json)

# The report's page is compiled in, so that the executable needs no other file.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/page.html report/page.js)
file(READ report/page.js report_script)
file(READ report/page.html report_html)
string(CONFIGURE "${report_html}" report_html @ONLY)
configure_file(report/page.h.in report_page.h @ONLY)

add_executable(weft
  main.cpp commands.cpp byte_progress.cpp machine_flags.cpp
  completion_command.cpp deck_commands.cpp export_command.cpp generate_command.cpp
  inspect_command.cpp plan_command.cpp report_command.cpp show_deck_command.cpp
  tokenize_command.cpp upcycle_command.cpp)
target_link_libraries(weft
  PRIVATE weft_checkpoint weft_cli weft_data weft_generate weft_plan weft_train
          nlohmann_json::nlohmann_json)
target_include_directories(weft PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(weft PRIVATE WEFT_VERSION="${PROJECT_VERSION}")
install(TARGETS weft)
