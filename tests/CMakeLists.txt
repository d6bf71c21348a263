# SPDX-License-Identifier: Apache-2.0
find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED cmocka)

# The suites find this copy beside them on a machine that has no cmocka.
file(REAL_PATH ${cmocka_LINK_LIBRARIES} cmocka_file)
file(COPY_FILE ${cmocka_file} ${PROJECT_BINARY_DIR}/libcmocka.so.0 ONLY_IF_DIFFERENT)

# A program is this library, which has main(), and files of CASEs.
file(GLOB sources CONFIGURE_DEPENDS harness/*.c)
add_library(test_harness OBJECT ${sources})
target_include_directories(test_harness PUBLIC harness PRIVATE ${cmocka_INCLUDE_DIRS})
target_link_libraries(test_harness PUBLIC tensorrail ${cmocka_LDFLAGS} Threads::Threads)

foreach(suite conformance)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.c)
  add_executable(trl-${suite} ${sources})
  target_link_libraries(trl-${suite} PRIVATE test_harness)
endforeach()
