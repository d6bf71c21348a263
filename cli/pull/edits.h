/* SPDX-License-Identifier: Apache-2.0 */
/* Tells the configs that a pull wrote from those that the user wrote or edited, and keeps those. */
#pragma once

#include "pull/output.h"

/* Whether a pull wrote this file of the destination, and nobody has changed it since. */
bool trl_edits_none(const struct trl_output *output, const char *name);
/* Follows the last write. Marks each staged file that is not weights, and adds a numbered backup to
 * the output if it replaces one of the user's. */
int trl_edits_keep(struct trl_output *output);
