# SPDX-License-Identifier: Apache-2.0
# The library's own objects, with another table of rails.
trl_bench_program(bench-core cost.c instant.c ../programs/common.c
                  $<FILTER:$<TARGET_OBJECTS:tensorrail_objects>,EXCLUDE,/rail/drivers\\.c>)
target_include_directories(bench-core PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bench-core PRIVATE Threads::Threads OpenSSL::Crypto ${CMAKE_DL_LIBS})
# As in the shared library, the caller's code is not optimised together with it.
set_source_files_properties(cost.c instant.c PROPERTIES COMPILE_OPTIONS -fno-lto)
get_target_property(lto tensorrail INTERPROCEDURAL_OPTIMIZATION)
if(lto)
  set_target_properties(bench-core PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
endif()
