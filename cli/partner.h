/* SPDX-License-Identifier: Apache-2.0 */
/* A second process, for a command that was given no address. */
#pragma once

#include <sys/types.h>

#include "command.h"

struct trl_partner {
    pid_t pid; /* 0 if there is none */
    char address[512];
};

/* Runs `command --listen` on loopback with the same rails and device. It ends with this process. */
int trl_partner_start(struct trl_partner *partner, const char *command,
                      const struct trl_options *options);
/* Fails if the process did not end cleanly. */
int trl_partner_stop(struct trl_partner *partner);
