# SPDX-License-Identifier: Apache-2.0
# GPU kernels are kept in the tree as PTX, which the driver compiles for whatever GPU it finds.
# `cmake --build build --target ptx` makes it afresh. That takes clang and no CUDA toolkit, and
# clang still targets the old GPUs and drivers that nvcc has dropped.
find_program(TRL_PTX_COMPILER clang)
add_custom_target(ptx)

# Gives `target` the header NAME.ptx.h, which has `folder`/NAME.ptx as the string NAME_ptx.
function(trl_embed_ptx target folder name)
  set(ptx ${folder}/${name}.ptx)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ptx})
  file(READ ${ptx} hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes ${hex})
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/ptx-headers/${name}.ptx.h
       CONTENT "static const char ${name}_ptx[] = {${bytes}0};\n")
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/ptx-headers)

  set(body ${PROJECT_BINARY_DIR}/ptx-headers/${name}.body)
  set(banner ${PROJECT_BINARY_DIR}/ptx-headers/${name}.banner)
  file(CONFIGURE OUTPUT ${banner} CONTENT
       "// SPDX-License-Identifier: Apache-2.0\n// The ptx target made this from ${name}.cu.\n")
  if(TRL_PTX_COMPILER)
    add_custom_target(ptx_${name} VERBATIM
      COMMAND ${TRL_PTX_COMPILER} -x cuda -std=c++17 -O3 -Wall -Werror -S --cuda-device-only
              --cuda-gpu-arch=sm_50 --cuda-path=/nonexistent -nocudainc -nocudalib
              ${folder}/${name}.cu -o ${body}
      COMMAND ${CMAKE_COMMAND} -E cat ${banner} ${body} > ${ptx})
  else()
    add_custom_target(ptx_${name} VERBATIM
      COMMAND ${CMAKE_COMMAND} -E echo "Making PTX needs clang; install it and configure again."
      COMMAND ${CMAKE_COMMAND} -E false)
  endif()
  add_dependencies(ptx ptx_${name})
endfunction()
