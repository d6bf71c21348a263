# SPDX-License-Identifier: Apache-2.0
# The package is one folder, with the library, the program and the plugins beside the extension.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

set(package ${PROJECT_BINARY_DIR}/python/tensorrail)
set(binaries tensorrail_core tensorrail_cli nccl-net-tensorrail)
if(TARGET plugin_TENSORRAIL)
  list(APPEND binaries plugin_TENSORRAIL)
endif()

file(GLOB sources CONFIGURE_DEPENDS ext/*.c)
add_library(tensorrail_core MODULE ${sources})
target_link_libraries(tensorrail_core PRIVATE tensorrail Python::Module Threads::Threads
                      ${CMAKE_DL_LIBS})
target_link_options(tensorrail_core PRIVATE LINKER:-z,relro,-z,now,--as-needed)
set_target_properties(tensorrail_core PROPERTIES OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so
                      LIBRARY_OUTPUT_DIRECTORY ${package} BUILD_RPATH $ORIGIN)
include(model/module.cmake OPTIONAL)
add_custom_target(python DEPENDS ${binaries})

if(SKBUILD)
  set_target_properties(${binaries} PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS ${binaries} DESTINATION tensorrail COMPONENT python)
  if(TRL_BUNDLE)
    include(bundle.cmake)
  endif()
else()
  # Links make the same folder in the build tree, for PYTHONPATH=build/python.
  file(GLOB files CONFIGURE_DEPENDS tensorrail/*)
  list(FILTER files EXCLUDE REGEX "/__pycache__$")
  list(APPEND files ../../libtensorrail.so.${PROJECT_VERSION_MAJOR} ../../libtensorrail.so
       ../../tensorrail ../../libnccl-net-tensorrail.so ../../libplugin_TENSORRAIL.so
       ${PROJECT_SOURCE_DIR}/include)
  file(MAKE_DIRECTORY ${package})
  foreach(file IN LISTS files)
    get_filename_component(name ${file} NAME)
    file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
