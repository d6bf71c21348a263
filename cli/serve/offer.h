/* SPDX-License-Identifier: Apache-2.0 */
/* Publishes a store on the model exchange. */
#pragma once

#include <tensorrail/model.h>

#include "serve/store.h"

/* Until `models` is closed, its thread alone may use the command's error message. */
int trl_offer_store(trl_models *models, struct trl_store *store, const char *device);
