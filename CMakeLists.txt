# SPDX-License-Identifier: Apache-2.0
cmake_minimum_required(VERSION 3.21)
project(tensorrail VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Moves tensors between GPUs and hosts over RDMA, TCP and shared memory")

option(TRL_TESTS "Build the tests, which need cmocka" OFF)
option(TRL_FUZZ "Build the fuzz targets, which need clang" OFF)
option(TRL_PYTHON "Build the Python package in python/ of the build folder" OFF)
option(TRL_LTO "Optimise across files, where the compiler can" OFF)
option(TRL_WERROR "Treat warnings as errors" ON)
set(TRL_SANITIZE "" CACHE STRING "A value for -fsanitize=")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Programs lie beside the library and find it there, so a copy of the build folder runs anywhere.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
include(GNUInstallDirs)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(CMAKE_INSTALL_RPATH $ORIGIN/${bin_to_lib})

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wvla
                    "$<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes;-Wmissing-prototypes>")
# Leaving a struct's last fields zero is the rule here, and clang warns of it more often than GCC.
add_compile_options($<$<C_COMPILER_ID:Clang>:-Wno-missing-field-initializers>)
if(TRL_WERROR)
  add_compile_options(-Werror)
endif()
if(TRL_SANITIZE)
  add_compile_options(-fsanitize=${TRL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TRL_SANITIZE})
else()
  # Ubuntu's compiler has this on and Debian's off, and it changes what they warn about.
  add_compile_options("$<$<NOT:$<CONFIG:Debug>>:-U_FORTIFY_SOURCE;-D_FORTIFY_SOURCE=2>")
endif()

if(SKBUILD)
  include(python/needs.cmake)
endif()
find_package(Threads REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

# Programs that drive the library's insides, such as fuzzers, link these objects.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
add_library(tensorrail_objects OBJECT ${sources})
target_include_directories(tensorrail_objects PUBLIC include src)
# Pairing pointers in vector registers stalls the loads that follow, and slows every small op.
target_compile_options(tensorrail_objects PRIVATE -fno-semantic-interposition -fno-plt
                       -fno-tree-slp-vectorize)
target_link_libraries(tensorrail_objects PUBLIC Threads::Threads OpenSSL::Crypto ${CMAKE_DL_LIBS} rt)
include(cmake/ptx.cmake)
trl_embed_ptx(tensorrail_objects ${PROJECT_SOURCE_DIR}/src/mem/cuda gather)

set(version_script ${PROJECT_SOURCE_DIR}/cmake/tensorrail.map)
add_library(tensorrail SHARED)
add_library(tensorrail::tensorrail ALIAS tensorrail)
target_link_libraries(tensorrail PRIVATE tensorrail_objects)
target_include_directories(tensorrail PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# nodelete: its state lasts as long as the process, even if a plugin that loaded it is unloaded.
target_link_options(tensorrail PRIVATE LINKER:--version-script=${version_script}
                    LINKER:-z,relro,-z,now,-z,nodelete,--as-needed)
set_target_properties(tensorrail PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR} INSTALL_RPATH ""
                      LINK_DEPENDS ${version_script})

if(TRL_LTO)
  include(CheckIPOSupported)
  check_ipo_supported(RESULT lto)
  set_target_properties(tensorrail tensorrail_objects PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${lto})
endif()

include(cmake/install.cmake)

# No test runs the command or these folders' programs under that sanitizer, so `all` skips them.
if(TRL_SANITIZE MATCHES thread)
  set(unused cli tests/verbs tests/ofi tests/cuda tests/nics)
elseif(TRL_SANITIZE)
  set(unused cli tests/nics)
endif()

set(folders cli plugins/nccl plugins/nixl bench)
if(TRL_PYTHON)
  list(APPEND folders python)
endif()
if(TRL_TESTS)
  enable_testing()
  list(APPEND folders tests tests/sim tests/fuzz tests/softnic tests/verbs tests/ofi tests/gpu
       tests/nccl tests/cuda tests/nics tests/model)
endif()
foreach(folder IN LISTS folders)
  if(folder IN_LIST unused)
    add_subdirectory(${folder} EXCLUDE_FROM_ALL)
  else()
    add_subdirectory(${folder})
  endif()
endforeach()
