/* SPDX-License-Identifier: Apache-2.0 */
/* The one-line commands with which a test steers the fabric and reads its counters. */
#include <fnmatch.h>

#include "fabric.h"

#define WORDS_MAX 16
#define BAD_SELECTOR "no NIC matches; give [HOST/]NAME[:PORT], in which NAME may be a pattern"

struct counters counted;
uint64_t alive[KINDS], held_bytes;

struct command {
    char *words[WORDS_MAX + 1]; /* after its name, and after the NICs if it takes any */
    uint64_t value;
    long host; /* -1 for all */
    const char *pattern;
    unsigned long port; /* 0 for all */
};

/* A command's handlers return NULL, or what is wrong. */
typedef const char *port_action(struct command *command, struct port *port);

static void parse_selector(struct command *command, char *text)
{
    char *slash = strchr(text, '/'), *colon = strchr(text, ':');
    command->host = slash ? strtol(text, NULL, 10) : -1;
    command->pattern = slash ? slash + 1 : text;
    command->port = colon ? strtoul(colon + 1, NULL, 10) : 0;
    if (colon)
        *colon = '\0';
}

static bool names_nic(const struct command *command, uint32_t index)
{
    return !fnmatch(command->pattern, slots[index].name, 0);
}

/* Acts on each port that the command names, or with `once` on one port of each NIC. */
static const char *for_ports(struct command *command, port_action *act, bool once)
{
    const char *wrong = BAD_SELECTOR;
    host_get(command->host < 0 ? 0 : (uint64_t)command->host);
    for (uint32_t i = 0; i < nic_count; i++) {
        for (long host = names_nic(command, i) ? 0 : HOSTS_MAX; host < HOSTS_MAX; host++) {
            if (!hosts[host] || (command->host >= 0 && host != command->host))
                continue;
            struct nic *nic = &hosts[host]->nics[i];
            uint32_t first = command->port ? (uint32_t)command->port : 1;
            uint32_t last = command->port || once ? first : UINT8_MAX;
            for (uint32_t number = first; number <= last && port_get(nic, number); number++)
                if ((wrong = act(command, port_get(nic, number))))
                    return wrong;
        }
    }
    return wrong;
}

static const char *answer(struct command *command, struct port *port)
{
    (void)command;
    counted.unanswered = 0;
    trl_list_each (context, &port->nic->contexts, struct context, entry)
        context->status->answers++;
    return NULL;
}

static void change_spec(struct nic *nic, const struct spec *spec)
{
    struct spec before = nic->spec;
    nic->spec = *spec;
    if (spec->firmware != before.firmware)
        answer(NULL, nic->ports);
    for (struct port *port = nic->ports; port < nic->ports + spec->ports; port++) {
        if (spec->state != before.state)
            set_port_state(port, (enum ibv_port_state)spec->state);
        if (spec->pkeys != before.pkeys)
            raise_port_event(port, IBV_EVENT_PKEY_CHANGE);
        if (spec->sm_lid != before.sm_lid)
            raise_port_event(port, IBV_EVENT_SM_CHANGE);
    }
}

static const char *assign_all(const struct command *command, struct spec *spec)
{
    const char *wrong = command->words[0] ? NULL : "give PROPERTY=VALUE after the NICs";
    for (char *const *word = command->words; *word && !wrong; word++)
        wrong = spec_assign(spec, *word, true);
    return wrong;
}

static const char *set(struct command *command, struct port *port)
{
    struct spec spec = port->nic->spec;
    const char *wrong = assign_all(command, &spec);
    if (wrong)
        return wrong;
    change_spec(port->nic, &spec);
    return command->host < 0 ? assign_all(command, &templates[port->nic->index]) : NULL;
}

static const char *up(struct command *command, struct port *port)
{
    (void)command;
    set_port_state(port, IBV_PORT_ACTIVE);
    return NULL;
}

static const char *down(struct command *command, struct port *port)
{
    (void)command;
    set_port_state(port, IBV_PORT_DOWN);
    return NULL;
}

static const char *blackout(struct command *command, struct port *port)
{
    int64_t duration = 0;
    const char *wrong = parse_duration(command->words[0] ? command->words[0] : "", &duration);
    port->dark_until = trl_until(sn_now(), duration);
    return wrong;
}

static const char *event(struct command *command, struct port *port)
{
    const char *name = command->words[0], *qp = name ? command->words[1] : NULL;
    return name && inject_event(port, name, qp ? (uint32_t)strtoul(qp, NULL, 0) : 0)
               ? NULL
               : "there is no such event or queue pair; docs/internals/softnic.md lists the events";
}

static const char *land(struct command *command, struct port *port)
{
    (void)command;
    trl_list_each (context, &port->nic->contexts, struct context, entry)
        bus_land(context, true);
    return NULL;
}

static const char *add_sent(struct command *command, struct port *port)
{
    command->value += port->nic->sent;
    return NULL;
}

static const char *add_received(struct command *command, struct port *port)
{
    command->value += port->nic->received;
    return NULL;
}

static const char *add_receives(struct command *command, struct port *port)
{
    trl_list_each (context, &port->nic->contexts, struct context, entry) {
        trl_list_each (object, &context->objects, struct object, entry) {
            const struct receives *queue = object->kind == SRQ  ? &((struct srq *)object)->receives
                                           : object->kind == QP ? &((struct qp *)object)->receives
                                                                : NULL;
            command->value += queue && queue->ring ? queue->ring->head - queue->next : 0;
            command->value += object->kind == ENDPOINT ? endpoint_receives(object) : 0;
        }
    }
    return NULL;
}

static const char *add_endpoints(struct command *command, struct port *port)
{
    command->value += port->nic->endpoint_count;
    return NULL;
}

static const char *add_queues(struct command *command, struct port *port)
{
    command->value += port->nic->queue_count;
    return NULL;
}

static const char *restore(struct command *command, struct port *port)
{
    struct nic *nic = port->nic;
    (void)command;
    templates[nic->index] = inventory[nic->index];
    if (port->number == 1) {
        change_spec(nic, &inventory[nic->index]);
        nic_forget(nic);
        nic->sent = nic->received = 0;
    }
    set_port_state(port, (enum ibv_port_state)nic->spec.state);
    return NULL;
}

static const char *get_of(struct command *command, const char *name, char *argument)
{
    static const struct {
        const char *name;
        port_action *add;
    } sums[] = {{"sent", add_sent},
                {"received", add_received},
                {"receives", add_receives},
                {"endpoints", add_endpoints},
                {"queues", add_queues}};
    uint64_t number = strtoull(argument, NULL, 0);
    for (size_t i = 0; i < TRL_COUNT(sums); i++) {
        if (!strcmp(name, sums[i].name)) {
            parse_selector(command, argument);
            return for_ports(command, sums[i].add, true);
        }
    }
    if (!strcmp(name, "class") && number < TRL_COUNT(counted.by_class)) {
        command->value = counted.by_class[number];
    } else if (!strcmp(name, "level") && number < TRL_COUNT(counted.by_level)) {
        command->value = counted.by_level[number];
    } else if (!strcmp(name, "partition")) {
        command->value = counted.by_partition[number % PKEY_FULL];
    } else if (!strcmp(name, "bar1") && host_get(number)) {
        command->value = hosts[number]->bar1;
    } else if (!strcmp(name, "registered")) {
        trl_list_each (process, &processes, struct process, entry)
            command->value += (uint64_t)process->pid == number ? process->registered : 0;
    } else {
        return "there is no such counter; see docs/internals/softnic.md";
    }
    return NULL;
}

#define COUNTER_ROW(name) {#name, &counted.name},

static const char *get(struct command *command)
{
    static const struct {
        const char *name;
        const uint64_t *value;
    } counters[] = {{"qps", &alive[QP]},       {"regions", &alive[MR]},
                    {"windows", &alive[MW]},   {"endpoints", &alive[ENDPOINT]},
                    {"queues", &alive[QUEUE]}, {"held", &held_bytes},
                    COUNTERS(COUNTER_ROW)};
    const char *name = command->words[0];
    if (name && command->words[1])
        return get_of(command, name, command->words[1]);
    for (size_t i = 0; name && i < TRL_COUNT(counters); i++) {
        if (!strcmp(name, counters[i].name)) {
            command->value = *counters[i].value;
            return NULL;
        }
    }
    return "there is no such counter, or it needs an argument; see docs/internals/softnic.md";
}

static const char *forgive(const char *word)
{
    if (!counted.misuse || !strstr(last_misuse, word))
        return "the last misuse, if there was one, does not have that word in it";
    counted.misuse--;
    return NULL;
}

static const char *run(struct command *command, char *line)
{
    static const struct {
        const char *name;
        port_action *act;
        bool once;
    } actions[] = {
        {"set", set, true},       {"up", up},
        {"down", down},           {"blackout", blackout},
        {"event", event, true},   {"land", land, true},
        {"answer", answer, true},
    };
    char *rest, *name = strtok_r(line, " ", &rest);
    size_t count = 0;
    while (name && count < WORDS_MAX && (command->words[count] = strtok_r(NULL, " ", &rest)))
        count++;
    if (name && !strcmp(name, "get"))
        return get(command);
    if (count && !strcmp(name, "forgive"))
        return forgive(command->words[0]);
    if (name && !strcmp(name, "reset")) {
        counted = (struct counters){.misuse = counted.misuse};
        *command = (struct command){.host = -1, .pattern = "*"};
        return for_ports(command, restore, false);
    }
    for (size_t i = 0; count && i < TRL_COUNT(actions); i++) {
        if (strcmp(name, actions[i].name) != 0)
            continue;
        parse_selector(command, command->words[0]);
        memmove((void *)command->words, (void *)(command->words + 1), count * sizeof(char *));
        return for_ports(command, actions[i].act, actions[i].once);
    }
    return "there is no such command, or it needs an argument; see docs/internals/softnic.md";
}

int on_command(struct request *request)
{
    struct sn_message *message = request->message;
    struct command command = {0};
    message->text[SN_TEXT_MAX - 1] = '\0';
    const char *wrong = run(&command, message->text);
    message->value = command.value;
    if (wrong)
        snprintf(message->text, sizeof(message->text), "%s", wrong);
    return wrong ? EINVAL : 0;
}
