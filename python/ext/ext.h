/* SPDX-License-Identifier: Apache-2.0 */
/*
 * tensorrail._core: the hot calls, and a thin layer over the rest for the Python files to wrap.
 *
 * The GIL guards everything here. Ops are posted and reaped with it held, and whatever may block
 * lets go of it, as does a call that finds the node's lock taken. The library's callbacks never
 * take it, so neither can wait for the other.
 */
#ifndef TRL_PYTHON_EXT_H
#define TRL_PYTHON_EXT_H

#include "stable.h"

#include <stdatomic.h>
#include <stdbool.h>

#include <tensorrail/rpc.h>

#include "dlpack.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL | METH_KEYWORDS
#define FINAL (Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE)
/* A function of the module, and its row in a table. */
#define FUNCTION(name) static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)
#define ROW(name)                                                                                  \
    {                                                                                              \
        .ml_name = #name, .ml_meth = py_##name, .ml_flags = METH_VARARGS                           \
    }

extern PyMethodDef node_functions[], memory_functions[], tensor_functions[], rendezvous_functions[],
    rpc_functions[], cluster_functions[], info_functions[], observe_functions[];
extern PyType_Spec handle_spec, node_spec, peer_spec, channel_spec, op_spec, tensor_spec,
    reply_spec;
extern PyTypeObject *handle_type, *node_type, *op_type, *tensor_type;

/* ---- support.c ------------------------------------------------------------------------------ */

#define RAISED (-1000) /* a status: a Python exception is set */

enum hook {
    HOOK_ERROR,
    HOOK_EXPORT,
    HOOK_ON_HOST,
    HOOK_STREAM,
    HOOK_WRITE,
    HOOK_VIEW_GUARD,
    HOOK_DTYPE,
    HOOK_REPLY,
    HOOK_FUTURE,
    HOOKS,
};
/* Takes a function for each hook. The package calls it as it is imported; see _hooks.py. */
PyObject *set_hooks(PyObject *module, PyObject *args, PyObject *keywords);
/* Calls one of the package's Python functions. `format` is Py_BuildValue's, and makes a tuple. */
PyObject *call_hook(enum hook hook, const char *format, ...);

/* These raise, and return NULL: the library's last error, or one of our own. */
PyObject *fail(int status);
PyObject *refuse(int status, const char *format, ...);
PyObject *raise_object(PyObject *error); /* steals it */
PyObject *none_or_fail(int status);
/* Text from the library may hold a peer's bytes, or be cut in mid-character. */
PyObject *text_of(const char *text);
PyObject *taken_text(int status, char **text); /* frees it */
/* Steals the item. If that is NULL or cannot be added, the list becomes NULL. */
void append(PyObject **list, PyObject *item);
/* The strings of a tuple, which must outlive them. Free the array with PyMem_Free. */
const char **strings_of(PyObject *tuple);
void *object_new(PyTypeObject *type);
void object_free(void *object);

/* Converters for "O&". NULL counts as None. */
int to_u64(PyObject *object, void *out);
int to_path(PyObject *object, void *out);     /* from bytes; None is NULL */
int to_wait(PyObject *object, void *out);     /* None is forever */
int to_deadline(PyObject *object, void *out); /* None is the library's default */
int to_topic(PyObject *object, void *out);    /* a number, or a name; None is 0 */

#define PARAMETERS_MAX 9
struct signature {
    const char *function;
    int required, positional;
    const char *names[PARAMETERS_MAX];
    PyObject *interned[PARAMETERS_MAX];
};
/* Sorts a vectorcall's arguments into `out`, which starts empty. An optional None stays NULL. */
bool parse(struct signature *signature, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
           PyObject **out);

/* ---- process.c ------------------------------------------------------------------------------ */

extern atomic_uint generation; /* counts forks */
extern atomic_bool finalizing;
/* Wakes the reaper thread, if it is asleep. */
void wake_reaper(void);
/* Runs no Python code: the line takes the same way as the library's. */
void log_warning(const char *what, const char *why);

/* ---- contention.c --------------------------------------------------------------------------- */

#define PAUSE_US 200

struct entry {
    bool inside;
    PyThreadState *thread; /* set while it is without the GIL */
    uint64_t serial;
    struct entry *next;
};
extern _Thread_local struct entry entered;
extern uint64_t last_contended;

/* For every statement that enters a node with the GIL. Other threads may run before it ends. They
 * release no handle until the library has returned, but may have by the time that it ends. */
#define ENTER(statement)                                                                           \
    do {                                                                                           \
        struct entry *entry_ = &entered;                                                           \
        entry_->inside = true;                                                                     \
        statement;                                                                                 \
        entry_->inside = false;                                                                    \
        if (entry_->thread)                                                                        \
            take_gil_back();                                                                       \
    } while (0)

/* The library's contention hook. It does nothing outside ENTER. */
void let_go_of_gil(void);
void take_gil_back(void);
/* Whether a call that let go, up to that `last_contended`, is in the library. Needs no GIL. */
bool calls_are_contended(uint64_t last);
/* Waits for those that are in it now, without the GIL. */
void await_contended_calls(void);
void forget_contended_calls(void);

/* ---- handle.c ------------------------------------------------------------------------------- */

struct kind {
    void (*release)(void *raw);
    void (*interrupt)(void *raw); /* optional: ends the calls that would hold a release up */
    int status;                   /* for a use after the release, with `closed` as its message */
    const char *closed;
};
#define RELEASE(name, function)                                                                    \
    static void release_##name(void *raw)                                                          \
    {                                                                                              \
        function(raw);                                                                             \
    }
extern const struct kind node_kind, peer_kind, channel_kind, region_kind, plan_kind;

/* Owns one of the library's handles. */
struct handle {
    PyObject ob_base;
    void *raw; /* NULL unless it is open */
    const struct kind *kind;
    struct node *node;
    PyObject *held;    /* kept alive until it is released */
    atomic_uint users; /* threads that use `raw` without the GIL */
    atomic_bool closing;
    bool borrowed; /* something else releases `raw` */
    unsigned generation;
};

#define NODE_CLOSED "the node is closed"

struct node {
    struct handle handle;
    trl_queue *queue; /* of all its ops */
    size_t pending;
    size_t watches; /* among the pending ops, those that hold no memory */
    unsigned polls; /* threads that may have taken results, and not yet marked their ops */
    PyObject *rail_names;
    uint64_t sends, flushed; /* messages posted, and how many of them before the last flush */
    bool has_stream_grants;  /* it has a grant on memory that a CUDA stream may be writing */
};

/* Runs a statement without the GIL. It names the handle's pointer `raw`, which stays valid. */
#define WITHOUT_GIL(owner, statement)                                                              \
    do {                                                                                           \
        void *raw = (owner)->raw;                                                                  \
        (owner)->users++;                                                                          \
        PyThreadState *thread = PyEval_SaveThread();                                               \
        statement;                                                                                 \
        (owner)->users--;                                                                          \
        PyEval_RestoreThread(thread);                                                              \
    } while (0)

/* An open handle of this kind, or NULL and an exception. Any Python code may close it again. */
struct handle *handle_of(void *object, const struct kind *kind);
bool handle_is(PyObject *object, const struct kind *kind);
int to_empty(PyObject *object, void *out); /* a handle that was never opened */
void handle_open(struct handle *handle, const struct kind *kind, void *raw, struct node *node,
                 void *held);
/* If it fails, it releases `raw`. */
struct handle *handle_new(const struct kind *kind, void *raw, struct node *node, void *held);
/* Closes it without releasing `raw`, once no other thread uses that. */
void *handle_detach(struct handle *handle);
/* Of two threads that close at once, neither returns before the release is over. */
void handle_close(struct handle *handle);
void handle_dealloc(PyObject *self);

typedef int wait_fn(void *raw, int64_t timeout_ns, void *context);
/* Repeats a wait in slices, without the GIL, and runs signal handlers between them. Returns its
 * status, or RAISED. `handle` may be NULL. */
int wait_on(struct handle *handle, wait_fn *wait, void *context, int64_t timeout_ns);

/* ---- tensor.c, export.c, pinned.c ----------------------------------------------------------- */

#define READ_ONLY "the destination is read-only, as bytes and JAX arrays are; pass a writable one"

/* Contiguous memory, ours or a framework's. */
struct tensor {
    PyObject ob_base;
    PyObject *owner;       /* keeps the memory */
    PyObject *stream_of;   /* gives its framework's current stream; may be NULL */
    PyObject *versioned;   /* the PyTorch tensor whose version counts its writes; may be NULL */
    struct handle *region; /* if it was passed as one */
    bool pooled;
    struct tensor_facts {
        char *data; /* never NULL */
        uint64_t size;
        struct trl_dtype dtype; /* no bits if DLPack has no such type */
        struct dl_device device;
        bool read_only, dead;
        bool permuted; /* a view in another order than its memory's; its shape is then flat */
        int ndim;
        int64_t shape[TRL_DIMS_MAX];
    } is;
};

/* A new reference. Runs Python code. */
struct tensor *tensor_of(PyObject *object);
/* The same, except that a strided tensor gives NULL with no exception. */
struct tensor *tensor_if_contiguous(PyObject *object);
/* Bytes that the caller vouches for. */
struct tensor *tensor_at(void *data, uint64_t size, bool read_only, PyObject *owner);
/* For memory that the library has chosen or filled. */
struct tensor *tensor_over(const struct trl_tensor *from, struct dl_device device, void *owner);
/* For an op on `node`. Runs no Python code unless it fails. */
bool tensor_describe(PyObject *object, struct node *node, bool writes, struct trl_tensor *out);
struct dl_device device_named(const char *name);
/* Takes over what its framework knows of the memory of another tensor. */
void tensor_inherit(struct tensor *tensor, const struct tensor *from);
bool tensor_is_pinned(const struct tensor *tensor);

PyObject *tensor_dlpack(PyObject *self, PyObject *args, PyObject *keywords);
int tensor_get_buffer(PyObject *self, Py_buffer *view, int flags);
void tensor_release_buffer(PyObject *self, Py_buffer *view);

/* ---- memory.c ------------------------------------------------------------------------------- */

/* A new reference: the object if it is a region, or else a region made for one op. */
struct handle *region_for(struct node *node, PyObject *object);

/* ---- rows.c --------------------------------------------------------------------------------- */

/* Other threads run while a longer list is read or merged. */
#define LONG_LIST 65536

struct row_kind {
    const char *name;
    size_t narrow, wide; /* the numbers in a row; all rows of a list have the one or the other */
    size_t most;
    const char *row, *shape; /* for errors */
};
extern const struct row_kind block_rows, range_rows;

struct rows {
    const void *first; /* never NULL */
    size_t count, width;
    struct tensor *array; /* that the rows may lie in */
    uint64_t *copy;
};
/* Call rows_free whatever it returns. Runs Python code. */
bool rows_read(PyObject *object, const struct row_kind *kind, struct rows *rows);
void rows_free(struct rows *rows);
bool blocks_are_strided(const struct rows *blocks);
bool plan_of(const struct rows *blocks, trl_plan **plan);

/* ---- op.c ----------------------------------------------------------------------------------- */

struct op {
    PyObject ob_base;
    trl_op *raw;
    struct node *node;
    PyObject *held[2];                     /* until it ends */
    struct handle *landing;                /* what a receive or call fills in */
    PyObject *(*collect)(struct op *self); /* its value or error, from `landing` */
    PyObject *wakers;
    bool ended;
    bool releases;        /* held[1] is a region that nothing else refers to */
    uint64_t send_number; /* among its node's messages; 0 if it sends none */
    bool receives;
    bool watches; /* for a peer's end; the queue then has no reference to it */
    bool cancel_asked;
    bool relayed;       /* a gather may call done(), which then does not count as reading it */
    bool abandoned;     /* by a cancelled asyncio.gather */
    PyObject *gatherer; /* a weak reference to the task that asyncio takes its value for */
    bool may_fail;      /* its failure draws no warning if nobody reads it */
    bool may_lose;      /* a receive whose value is lost unless the program sees its end */
    struct {
        struct op *next, **link;
    } unread;
    struct trl_result result;
    char *message;
};

/* Makes an op and its options. `stream` is a handle as an int, None or NULL. */
struct op *op_new(struct node *node, PyObject *timeout, uint32_t flags, PyObject *stream,
                  struct trl_op_opts *opts);
void op_hold(struct op *op, void *first, void *second);
/* Another thread may reap the op before the post returns, so the queue's share is counted first. */
#define POST(op, status, call)                                                                     \
    do {                                                                                           \
        (op)->node->pending++;                                                                     \
        Py_INCREF((PyObject *)(op));                                                               \
        ENTER((status) = (call));                                                                  \
        if (status) {                                                                              \
            (op)->node->pending--;                                                                 \
            Py_DECREF((PyObject *)(op));                                                           \
        }                                                                                          \
    } while (0)
/* Takes the status of the POST, with no Python code run since. Steals the op. */
PyObject *op_posted(struct op *op, int status);
/* Has an op that was just posted be cancelled once nothing refers to it. */
void op_make_watch(struct op *op);
/* Raises for an op that has ended. Steals `message` and `partial`, which may be NULL. */
PyObject *op_raise(struct op *op, int status, PyObject *message, int code, PyObject *partial);
/* Completes every op that has ended: drops its memory and wakes its waiters. */
void reap(struct node *node);
/* Reaps it if it can, and does not wait. */
bool op_has_ended(struct op *op);
/* If false, `status` is RAISED or the library's reason. */
bool op_await_end(struct op *op, int64_t timeout, int *status);
void op_dealloc(PyObject *self);
PyObject *rails_in(struct node *node, uint64_t mask);

/* ---- post.c, transfer.c --------------------------------------------------------------------- */

/* Other threads run while a longer notification is copied. */
#define LONG_PAYLOAD (1 << 20)

/* `wanted` and `object` may be NULL. */
bool add_flag(PyObject *wanted, uint32_t flag, uint32_t *flags);
bool view_bytes(PyObject *object, Py_buffer *view);
void release_bytes(Py_buffer *view);

/* What an op does, besides reading its tensors. */
enum effect {
    WRITES = 1 << 0,
    NOTIFIES = 1 << 1, /* the peer's program hears of it, and may then use this node's grants */
};
/* op_new, for an op that follows the streams of its tensors. Most need no Python code for that. */
struct op *op_after_stream(struct node *node, struct tensor *const *tensors, size_t count,
                           unsigned effects, PyObject *stream, PyObject *timeout, uint32_t flags,
                           struct trl_op_opts *opts);

typedef PyObject *method_fn(PyObject *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords);
method_fn peer_write, peer_read, peer_write_many, peer_read_many;

/* ---- future.c ------------------------------------------------------------------------------- */

#define FUTURE_METHODS(X)                                                                          \
    X(result)                                                                                      \
    X(exception) X(add_done_callback) X(remove_done_callback) X(get_loop) X(_make_cancelled_error)
#define DECLARE(name) PyObject *future_##name(PyObject *self, PyObject *args, PyObject *keywords);
FUTURE_METHODS(DECLARE)
#undef DECLARE
PyObject *future_await(PyObject *self);
PyObject *future_blocking(PyObject *self, void *closure);

/* ---- rendezvous.c --------------------------------------------------------------------------- */

/* Whether an op that has ended is a receive of keys that took any, as a failed one may have. */
bool took_values(const struct op *op);

/* ---- unread.c ------------------------------------------------------------------------------- */

/* An op that has failed, or has received, is unread until the program has seen its end. */
void unread_add(struct op *op);
void unread_remove(struct op *op);
/* Warns if it is still unread and that hides a loss, and removes it. */
void unread_report(struct op *op);
void unread_report_all(void);

/* ---- cluster.c ------------------------------------------------------------------------------ */

int cluster_open(PyObject *cluster, const struct trl_node_opts *opts, trl_node **node);

/* ---- For the package's other extension modules, in a capsule of this name -------------------- */

#define CORE_API "tensorrail._core._api"

struct core_api {
    struct handle *(*handle_of)(void *object, const struct kind *kind);
    struct handle *(*handle_new)(const struct kind *kind, void *raw, struct node *node, void *held);
    struct op *(*op_new)(struct node *node, PyObject *timeout, uint32_t flags, PyObject *stream,
                         struct trl_op_opts *opts);
    PyObject *(*op_posted)(struct op *op, int status);
    PyObject *(*fail)(int status);
    int (*to_wait)(PyObject *object, void *out);
    const struct kind *node_kind, *peer_kind, *region_kind;
};

#endif
