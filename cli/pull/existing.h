/* SPDX-License-Identifier: Apache-2.0 */
/* The model that is at the destination already, and what the pull means for it. */
#pragma once

#include "pull/layout.h"
#include "pull/output.h"

/* Its files that no new one replaces, and that a loader could take for the new model. */
struct trl_existing {
    char **leftovers;
    size_t count;
    struct trl_name_list strays; /* the user's files that a loader will read with the new model */
};

/* Fails if a subset would replace more tensors than it has, if another model would lose a shard,
 * or if from_pretrained would go on loading a model that is not this pull's to remove. `existing`
 * is zeroed, or has an earlier result. */
int trl_existing_survey(struct trl_existing *existing, const struct trl_output *output,
                        const struct trl_layout *layout);
void trl_existing_free(struct trl_existing *existing);
