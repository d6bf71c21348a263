/* SPDX-License-Identifier: Apache-2.0 */
/* Chooses the files that `serve` exposes. */
#pragma once

#include "model/folder.h"

/* Opens the model at the operand and, if that is a folder, what the model needs in order to load
 * and what --include names. Close the model even if this fails. */
int trl_contents_open(const struct trl_options *options, struct trl_model *model,
                      struct trl_name_list *left_out);
