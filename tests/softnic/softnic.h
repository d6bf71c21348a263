/* SPDX-License-Identifier: Apache-2.0 */
/* Steers the software NIC from a test that runs under it. docs/internals/softnic.md lists the
 * commands. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Whether this process runs under `softnic`. */
bool softnic_present(void);
/* Runs one command, and returns the counter that it asks for, or 0. A command that fails ends the
 * process with the reason. */
__attribute__((format(printf, 1, 2))) int64_t softnic(const char *format, ...);
