# SPDX-License-Identifier: Apache-2.0
# A project of its own, which uses an installed Tensorrail:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.21)
project(tensorrail_examples LANGUAGES C)

find_package(tensorrail 0.1 REQUIRED)
find_package(Threads REQUIRED)
foreach(example write revoke parameter_server prefill)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE tensorrail::tensorrail Threads::Threads)
endforeach()
