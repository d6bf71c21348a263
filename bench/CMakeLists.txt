# SPDX-License-Identifier: Apache-2.0
# The benchmarks' own programs. Only the target `bench` builds them.
add_custom_target(bench DEPENDS tensorrail_cli)
if(TARGET plugin_TENSORRAIL AND NOT TRL_SANITIZE)
  add_dependencies(bench plugin_TENSORRAIL)
endif()

function(trl_bench_program name)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARGN})
  add_dependencies(bench ${name})
endfunction()

file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list IN LISTS lists)
  get_filename_component(folder ${list} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
