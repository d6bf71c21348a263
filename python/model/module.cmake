# SPDX-License-Identifier: Apache-2.0
# tensorrail._model, the binding of the model exchange. Only tensorrail.weights loads it.
file(GLOB model_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
add_library(tensorrail_model_binding MODULE ${model_sources})
target_link_libraries(tensorrail_model_binding PRIVATE tensorrail Python::Module)
target_link_options(tensorrail_model_binding PRIVATE LINKER:-z,relro,-z,now,--as-needed)
set_target_properties(tensorrail_model_binding PROPERTIES OUTPUT_NAME _model PREFIX ""
                      SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package} BUILD_RPATH $ORIGIN)
list(APPEND binaries tensorrail_model_binding)
