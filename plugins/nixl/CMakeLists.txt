# SPDX-License-Identifier: Apache-2.0
# A toolchain file that names no C++ compiler must not get the build machine's.
if(NOT CMAKE_CROSSCOMPILING)
  include(CheckLanguage)
  check_language(CXX)
endif()
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  message(WARNING "The NIXL backend is left out, since it needs a C++20 compiler. Install g++.")
  unset(CMAKE_CXX_COMPILER CACHE) # so that the next run looks again
  return()
endif()

# The releases whose layouts abi.h has are stated once, where `tensorrail.nixl` can read them too.
set(module ${PROJECT_SOURCE_DIR}/python/tensorrail/nixl.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${module})
file(STRINGS ${module} releases REGEX "^(OLDEST|NEWEST) = ")
list(TRANSFORM releases REPLACE "^([A-Z]+) = " "NIXL_\\1=")

add_library(plugin_TENSORRAIL MODULE agent.cpp engine.cpp lists.cpp plugin.cpp)
target_compile_definitions(plugin_TENSORRAIL PRIVATE ${releases})
target_compile_options(plugin_TENSORRAIL PRIVATE -Wno-missing-field-initializers)
target_link_libraries(plugin_TENSORRAIL PRIVATE tensorrail Threads::Threads ${CMAKE_DL_LIBS})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(plugin_TENSORRAIL PRIVATE LINKER:--version-script=${exports}
                    LINKER:-z,relro,-z,now,--as-needed)
set_target_properties(plugin_TENSORRAIL PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF
                      CXX_VISIBILITY_PRESET hidden CXX_SCAN_FOR_MODULES OFF LINK_DEPENDS ${exports}
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH $ORIGIN)
if(TRL_SANITIZE)
  # NIXL's wheels have no sanitizer's runtime, so nothing loads it unless that is preloaded.
  set_target_properties(plugin_TENSORRAIL PROPERTIES EXCLUDE_FROM_ALL ON)
else()
  install(TARGETS plugin_TENSORRAIL DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
