# SPDX-License-Identifier: Apache-2.0
# libFuzzer targets. Other builds only declare them, so that clang-tidy knows their flags.
find_package(PkgConfig REQUIRED)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)

if(NOT TRL_FUZZ)
  set_directory_properties(PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

# The library, with mock.c in place of its rails and its clock.
add_library(fuzz_library STATIC mock.c)
target_link_libraries(fuzz_library PUBLIC tensorrail_objects)

# fuzzer(NAME RUNS [OPTION...]): a test makes that many runs, or as many as fit in 8 seconds.
function(fuzzer name runs)
  add_executable(fuzz-${name} ${name}.c)
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
  if(TRL_FUZZ)
    add_test(NAME fuzz.${name} COMMAND fuzz-${name} -seed=1 -runs=${runs} -max_total_time=8
             -len_control=0 -verbosity=0 -print_funcs=0 -print_final_stats=1 ${ARGN})
  endif()
endfunction()

fuzzer(handshake 10000 -max_len=512)
target_link_libraries(fuzz-handshake PRIVATE fuzz_library)

fuzzer(frames 50000 -max_len=512)
target_link_libraries(fuzz-frames PRIVATE fuzz_library)

fuzzer(services 20000 -max_len=256)
target_sources(fuzz-services PRIVATE peer.c)
target_link_libraries(fuzz-services PRIVATE fuzz_library)

fuzzer(model 8000 -max_len=256)
target_sources(fuzz-model PRIVATE peer.c)
target_link_libraries(fuzz-model PRIVATE fuzz_library)
target_link_options(fuzz-model PRIVATE LINKER:--wrap=trl_connect_start,--wrap=trl_frame_send_control)

fuzzer(ticket 100000 -max_len=256)
target_link_libraries(fuzz-ticket PRIVATE fuzz_library)

set(seeds ${CMAKE_CURRENT_SOURCE_DIR}/seeds)
fuzzer(safetensors 50000 -max_len=4096 -seed_inputs=${seeds}/header.json,${seeds}/index.json)
target_sources(fuzz-safetensors PRIVATE ../../cli/base.c ../../cli/model/cursor.c
               ../../cli/model/safetensors.c ../../cli/model/sniff.c)
target_include_directories(fuzz-safetensors PRIVATE ../../cli)
target_link_libraries(fuzz-safetensors PRIVATE PkgConfig::jansson)

fuzzer(cluster 50000 -max_len=1024
       -seed_inputs=${seeds}/cluster.json,${seeds}/slurm.env,${seeds}/torchrun.env)
target_sources(fuzz-cluster PRIVATE ../../src/services/cluster/json.c ../../src/services/cluster/launcher.c
               ../../src/services/cluster/spec.c)
target_link_libraries(fuzz-cluster PRIVATE fuzz_library ${CMAKE_DL_LIBS})
