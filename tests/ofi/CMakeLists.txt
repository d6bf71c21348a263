# SPDX-License-Identifier: Apache-2.0
# One program holds this rail's cases and the two common suites, so that libfabric starts only once.
add_executable(trl-ofi cases.c $<TARGET_OBJECTS:trl-conformance> $<TARGET_OBJECTS:trl-faults>)
target_include_directories(trl-ofi PRIVATE ../faults)
target_link_libraries(trl-ofi PRIVATE test_harness ${CMAKE_DL_LIBS})

find_library(REAL_LIBFABRIC fabric REQUIRED)
add_library(strict_libfabric MODULE strict.c)
target_compile_definitions(strict_libfabric PRIVATE REAL_LIBFABRIC="${REAL_LIBFABRIC}")
target_link_libraries(strict_libfabric PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(strict_libfabric PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/strict.map,-Bsymbolic)
set_target_properties(strict_libfabric PROPERTIES OUTPUT_NAME fabric SUFFIX .so.1
                      C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/strict)

if(TRL_SANITIZE MATCHES address)
  foreach(part cases tcp_rdma tcp_sendrecv shm_rdma shm_sendrecv efa cxi messages)
    add_test(NAME ofi.${part} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} ${part})
    set_tests_properties(ofi.${part} PROPERTIES LABELS ofi)
  endforeach()
endif()
