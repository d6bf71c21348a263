# SPDX-License-Identifier: Apache-2.0
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(trl-model ${sources})
target_link_libraries(trl-model PRIVATE test_harness)

# model(RAIL DEVICE FILTER)
function(model rail device filter)
  if(NOT device MATCHES cuda)
    set(require --require) # only a GPU may be absent
  endif()
  add_test(NAME model.${rail}.${device} COMMAND trl-model ${require} --rails ${rail}
           --device ${device} --peer-device ${device} --filter ${filter})
  set_tests_properties(model.${rail}.${device} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# These cases never wait for a lease to run out.
set(quick "slices_*,commit_*,resume_*,share_among_*,share_with_a_liar,close_*")
if(TRL_SANITIZE MATCHES thread)
  model(tcp cpu "commit_*,share_among_*,share_with_a_liar,close_*,version_*_racing_*")
elseif(TRL_SANITIZE)
  model(tcp cpu "*")
  model(shm emulated ${quick})
else()
  model(shm cpu ${quick})
  model(tcp cuda ${quick})
  add_dependencies(trl-model softnic)
  add_test(NAME model.verbs COMMAND softnic --nics 2 -- $<TARGET_FILE:trl-model> --require
           --rails verbs --filter ${quick})
  set_tests_properties(model.verbs PROPERTIES LABELS softnic SKIP_RETURN_CODE 77)
endif()
