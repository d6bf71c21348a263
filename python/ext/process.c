/* SPDX-License-Identifier: Apache-2.0 */
/* The module, and its link with the reaper thread: a pipe that carries log lines and wake-ups. */
#include "ext.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#define PIPE_SIZE (256 * 1024)

PyTypeObject *handle_type, *node_type, *op_type, *tensor_type;
atomic_uint generation;
atomic_bool finalizing;

static int ends[2] = {-1, -1};
static bool asleep;
static atomic_uint lost_lines;

static void put(const char *record, size_t size)
{
    /* A full pipe wakes its reader too, so a wake-up is never lost. */
    if (write(ends[1], record, size) < 0 && *record)
        lost_lines++;
}

static void on_log(void *user, int level, const char *line)
{
    (void)user;
    char record[PIPE_BUF];
    put(record, (size_t)snprintf(record, sizeof(record), "%c%.4000s", level, line) + 1);
}

void log_warning(const char *what, const char *why)
{
    char line[PIPE_BUF];
    snprintf(line, sizeof(line), "%s%s", what, why);
    on_log(NULL, TRL_LOG_WARN, line);
}

void wake_reaper(void)
{
    if (asleep)
        put("", 1);
    asleep = false;
}

static void forked(void)
{
    generation++;
    forget_contended_calls();
    lost_lines = 0;
    for (size_t i = 0; i < COUNT(ends); i++) {
        if (ends[i] >= 0)
            close(ends[i]);
        ends[i] = -1;
    }
}

FUNCTION(open_pipe)
{
    (void)args;
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
        return PyErr_SetFromErrno(PyExc_OSError);
    fcntl(ends[1], F_SETPIPE_SZ, PIPE_SIZE);
    /* A logger's level may change at any time, and no line is logged for each op. */
    trl_set_log(on_log, NULL, TRL_LOG_DEBUG);
    return PyLong_FromLong(ends[0]);
}

FUNCTION(take_lost_lines)
{
    (void)args;
    return PyLong_FromUnsignedLong(atomic_exchange(&lost_lines, 0));
}

FUNCTION(report_unread)
{
    (void)args;
    unread_report_all();
    Py_RETURN_NONE;
}

FUNCTION(arm_wakeup)
{
    (void)args;
    asleep = true;
    Py_RETURN_NONE;
}

FUNCTION(wakeup_armed)
{
    (void)args;
    return PyBool_FromLong(asleep);
}

FUNCTION(wake_reaper)
{
    (void)args;
    wake_reaper();
    Py_RETURN_NONE;
}

FUNCTION(finalize)
{
    (void)args;
    finalizing = true;
    Py_RETURN_NONE;
}

/* Checks a time that the Python files keep themselves. The second argument stands in for None. */
FUNCTION(seconds)
{
    PyObject *given, *fallback;
    int64_t timeout;
    if (!PyArg_ParseTuple(args, "OO", &given, &fallback) || !to_wait(given, &timeout))
        return NULL;
    return PyNumber_Float(given == Py_None ? fallback : given);
}

static PyMethodDef process_functions[] = {
    ROW(open_pipe),
    ROW(take_lost_lines),
    ROW(report_unread),
    ROW(arm_wakeup),
    ROW(wakeup_armed),
    ROW(wake_reaper),
    ROW(finalize),
    ROW(seconds),
    {"set_hooks", (PyCFunction)(void (*)(void))set_hooks, METH_VARARGS | METH_KEYWORDS, NULL},
    {0},
};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base)
{
    PyObject *type = PyType_FromSpecWithBases(spec, (PyObject *)base);
    if (type && PyModule_AddType(module, (PyTypeObject *)type))
        Py_CLEAR(type);
    return (PyTypeObject *)type;
}

static bool add_api(PyObject *module)
{
    static struct core_api api = {handle_of, handle_new, op_new,     op_posted,   fail,
                                  to_wait,   &node_kind, &peer_kind, &region_kind};
    PyObject *capsule = PyCapsule_New(&api, CORE_API, NULL);
    bool added = !PyModule_AddObjectRef(module, "_api", capsule);
    Py_XDECREF(capsule);
    return added;
}

static bool fill(PyObject *module)
{
    PyMethodDef *tables[] = {process_functions,    node_functions, memory_functions,
                             tensor_functions,     rpc_functions,  cluster_functions,
                             rendezvous_functions, info_functions, observe_functions};
    for (size_t i = 0; i < COUNT(tables); i++)
        if (PyModule_AddFunctions(module, tables[i]))
            return false;
    return (handle_type = add_type(module, &handle_spec, NULL)) &&
           (node_type = add_type(module, &node_spec, handle_type)) &&
           add_type(module, &peer_spec, handle_type) &&
           add_type(module, &channel_spec, handle_type) && add_type(module, &reply_spec, NULL) &&
           (op_type = add_type(module, &op_spec, NULL)) &&
           (tensor_type = add_type(module, &tensor_spec, NULL)) && add_api(module) &&
           !PyModule_AddStringConstant(module, "version", trl_version());
}

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorrail._core",
                                            .m_size = -1};
    if (pthread_atfork(NULL, NULL, forked))
        return PyErr_NoMemory();
    trl_set_contention_hook(let_go_of_gil);
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill(module))
        Py_CLEAR(module);
    return module;
}
