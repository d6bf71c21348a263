/* SPDX-License-Identifier: Apache-2.0 */
/*
 * tensorrail._model: a thin layer over model.h, for tensorrail.weights to wrap.
 *
 * Its handles and ops are those of tensorrail._core, whose functions it reaches through `core`. It
 * enters the library only without the GIL, since an offer's check takes it on the service's thread.
 */
#ifndef TRL_PYTHON_MODEL_BINDING_H
#define TRL_PYTHON_MODEL_BINDING_H

#include "../ext/ext.h"

#include <tensorrail/model.h>

extern const struct core_api *core;
extern const struct kind models_kind;
extern PyMethodDef publish_functions[], pull_functions[];

/* A converter for "O&": an open handle of the node's model service. */
int to_models(PyObject *object, void *out);

/* A tuple of handles, which no other thread can release until they are given back. */
struct borrowed {
    PyObject *tuple;
    void **raw;
    size_t count;
};
/* Call give_back whatever it returns. */
bool borrow(PyObject *tuple, const struct kind *kind, struct borrowed *handles);
void give_back(struct borrowed *handles);

typedef int post_fn(void *raw, void *arguments, const struct trl_op_opts *opts, trl_op **op);
/* Calls `function` on the handle, and returns its op, which keeps `held` alive until it ends. */
PyObject *post(struct handle *handle, post_fn *function, void *arguments, PyObject *timeout,
               uint32_t flags, PyObject *held);

#endif
