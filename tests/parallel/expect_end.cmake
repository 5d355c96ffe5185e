# cmake -DCOMMAND=list -DSTATUS=number -DPATTERN=regex -P this: the command must exit with STATUS,
# and match PATTERN once. CTest alone can check the status or the output, but not both.
execute_process(COMMAND ${COMMAND} TIMEOUT 60
                RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
string(REGEX MATCHALL "${PATTERN}" matches "${output}")
list(LENGTH matches count)
if(NOT status STREQUAL STATUS OR NOT count EQUAL 1)
  message(FATAL_ERROR "Expected status ${STATUS} and '${PATTERN}' once. Got ${status}:\n${output}")
endif()
