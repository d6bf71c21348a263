/* SPDX-License-Identifier: Apache-2.0 */
/* One seed: a random cluster does random things under random faults, and then has to recover. */
#include "net.h"

#define RECOVERY_MAX (120 * TRL_SEC)
#define BULK_ODDS 64

static struct trl_rail_pace any_pace(void)
{
    struct trl_rail_pace pace = {.frag_max = trl_round_up(world.slot_max >> below(4), 128)};
    pace.frag_min = trl_max(pace.frag_max >> below(4), 128);
    pace.window = pace.frag_max << below(4);
    pace.blocks = (uint32_t)any_scale(32);
    pace.concurrency = (uint32_t)any_scale(4);
    return pace;
}

static void add_models(enum trl_rail_type type, uint32_t flags, uint64_t count)
{
    struct trl_rail_caps caps = {.flags = flags, .kinds = 1U << TRL_MEM_HOST, .numa_node = -1};
    bool bulk = world.slot_max > TRL_EAGER_MAX;
    caps.packet_max = (bulk ? 16384U : 1024U) << below(3);
    caps.packet_max += one_in(2) ? (uint32_t)below(8) : 0;
    caps.eager_max = (uint32_t)(bulk ? TRL_EAGER_MAX : world.slot_max >> (1 + below(5)));
    caps.inline_max = caps.eager_max >> below(2);
    caps.pool_write_max = caps.pool_read_max = caps.inline_max >> below(2);
    caps.host = any_pace();
    caps.device = any_pace();
    for (uint64_t i = 0; i < count; i++) {
        struct model *model = &world.models[world.model_count++];
        *model = (struct model){type, caps, .latency = TRL_USEC * (int64_t)any_scale(100)};
        model->bytes_per_usec =
            100 * any_scale(100) + (world.options.healthy || world.options.script ? 1000 : 0);
        model->depth = 1 + (unsigned)any_scale(64);
    }
}

static const struct model control_model = {
    TRL_RAIL_TCP, {.packet_max = 65536}, 50 * TRL_USEC, 1000, .depth = 1024};

static void choose_models(void)
{
    add_models(TRL_RAIL_SHM, TRL_RAIL_SOFT | TRL_RAIL_PULL_ONLY, one_in(3));
    add_models(TRL_RAIL_VERBS, TRL_RAIL_PINS | TRL_RAIL_EARLY_ACK, below(3));
    add_models(TRL_RAIL_TCP, TRL_RAIL_SOFT, world.model_count ? below(3) : 1 + below(2));
}

static void build_cluster(void)
{
    world.slot_max = one_in(BULK_ODDS) ? 384 * TRL_KIB : TRL_KIB << below(4);
    world.channel_count = world.slot_max > TRL_EAGER_MAX ? CHANNELS_MAX : 1 + (unsigned)below(2);
    world.settings.link_timeout = 50 * TRL_MSEC * (int64_t)any_scale(10);
    world.settings.peer_timeout = world.settings.link_timeout * (20 + (int64_t)below(100));
    world.settings.timeout = 2 * TRL_SEC;
    world.settings.nap = 20 * TRL_USEC * (int64_t)any_scale(50);
    world.settings.linger = any_duration();

    choose_models();
    world.models[CONTROL] = control_model;
    world.isolated = !world.options.healthy && one_in(4);
    world.advertise_odds = (unsigned)below(3);
    world.ready_sends = one_in(2);

    /* All hosts share the last network. */
    world.host_count = 2 + one_in(3);
    for (struct host *host = world.hosts; host != world.hosts + world.host_count; host++) {
        host->machine = world.model_count > 1 && one_in(4);
        for (unsigned i = 0; i < world.model_count; i++)
            host->has[i] = i + 1 == world.model_count || !one_in(8);
        node_start(host);
    }
}

void scenario_plain_cluster(unsigned host_count)
{
    world.slot_max = world.slot_max ? world.slot_max : 8 * TRL_KIB;
    world.channel_count = 1;
    world.settings.link_timeout = 500 * TRL_MSEC;
    world.settings.peer_timeout = 60 * TRL_SEC;
    world.settings.timeout = world.settings.linger = 30 * TRL_SEC;
    world.settings.nap = TRL_MSEC;
    world.models[CONTROL] = control_model;
    while (world.model_count < 2) {
        world.model_count = 0;
        choose_models();
    }
    while (world.host_count < host_count) {
        struct host *host = &world.hosts[world.host_count++];
        host->gpu = -1;
        memset(host->has, true, world.model_count);
        node_start(host);
    }
}

/* ---- What the user does --------------------------------------------------------------------- */

static uint64_t any_message_size(void)
{
    return one_in(2) ? below(world.slot_max) : any_scale(world.slot_max) - 1;
}

static void act_write(struct end *end)
{
    post_transfer(end, TRL_OP_WRITE, false);
}

static void act_read(struct end *end)
{
    post_transfer(end, TRL_OP_READ, false);
}

static void act_notify(struct end *end)
{
    post_notify(end, any_scale(TRL_NOTIFY_MAX), false);
}

static unsigned any_channel(void)
{
    return (unsigned)below(trl_min(world.channel_count, 2));
}

static void act_send(struct end *end)
{
    unsigned channel = any_channel();
    uint64_t tag = below(TAGS);
    post_send(end, channel, tag, any_message_size(), false);
}

static void act_recv(struct end *end)
{
    unsigned channel = any_channel();
    uint64_t tag = one_in(2) ? TRL_ANY_TAG : below(TAGS);
    post_recv(end, channel, tag, one_in(8) ? any_message_size() : world.slot_max, false);
}

static bool can_post(const struct end *end)
{
    return end->held && is_running(end->node);
}

/* Receives that run ahead of their sends, as a pipeline's do, so that sends find them
 * advertised. */
static void act_pipeline(struct end *end)
{
    unsigned channel = any_channel(), depth = 1 + (unsigned)below(4);
    if (world.options.brief || world.slot_max > TRL_EAGER_MAX)
        return;
    for (unsigned i = 0; i < 2 * depth; i++) {
        if (i < depth && can_post(end))
            post_recv(end, channel, TRL_ANY_TAG, world.slot_max, one_in(2));
        else if (i >= depth && can_post(end->far))
            post_send(end->far, channel, below(TAGS), any_message_size(), one_in(2));
        if (i + 1 == depth || one_in(4))
            run_for(TRL_USEC * (int64_t)below(500));
    }
    if (!world.options.healthy && one_in(4))
        fault_kill_link();
}

/* Enough to fill the queues and windows, and to make tables grow. */
static void act_burst(struct end *end)
{
    if (!one_in(16) || world.options.brief || world.slot_max > TRL_EAGER_MAX)
        return;
    for (uint64_t left = any_scale(200); left; left--)
        post_transfer(end, one_in(2) ? TRL_OP_READ : TRL_OP_WRITE, false);
}

/* Messages or receives that nothing matches, until the channel needs an index to search them. */
static void act_pile_up(struct end *end)
{
    if (!one_in(16) || world.options.brief || world.slot_max > TRL_EAGER_MAX)
        return;
    bool sends = one_in(2);
    for (uint64_t left = 32 + below(16); left; left--) {
        uint64_t tag = TAGS + below(8);
        if (sends)
            post_send(end, 0, tag, left, true);
        else
            post_recv(end, 0, tag, world.slot_max, true);
    }
}

/* Enough to run out of credit: for notifications, on one channel, or with the whole peer. */
static void act_flood(struct end *end)
{
    if (world.channel_count < CHANNELS_MAX || world.flooded)
        return;
    world.flooded = true;
    if (one_in(3)) {
        end->far->node->lazy = true;
        for (uint64_t i = 0; i < 300 && end->held; i++)
            post_notify(end, TRL_NOTIFY_MAX, true);
        return;
    }
    for (unsigned channel = one_in(3) ? CHANNELS_MAX : 1; channel--;)
        for (uint64_t i = 0; i < 18; i++)
            post_send(end, channel, i % TAGS, TRL_EAGER_MAX - i, true);
}

static struct op *any_running(struct node *node)
{
    struct op *chosen = NULL;
    unsigned seen = 0;
    trl_list_each (op, &node->running, struct op, node_entry)
        if (op->handle && one_in(++seen))
            chosen = op;
    return chosen;
}

static void act_cancel(struct end *end)
{
    struct op *op = any_running(end->node);
    if (op)
        cancel(op);
}

static void act_wait(struct end *end)
{
    struct op *op = any_running(end->node);
    if (op)
        wait_for(op);
}

/* The user may cancel an op that has ended, and ask about rails at any time. */
static void act_meddle(struct end *end)
{
    struct node *node = end->node;
    struct op *op = trl_list_first(&node->finished, struct op, node_entry);
    if (op && op->handle)
        cancel(op);
    for (unsigned i = 0; i < node->base.core.ctx.slot_count; i++) {
        struct trl_rail_info info = {0};
        trl_pairing_describe(&end->peer->conn, &node->base.core.ctx.slots[i], &info);
        check(info.state == TRL_RAIL_ACTIVE || info.reason[0], "a rail is unused, with no reason");
    }
}

static void act_close_channel(struct end *end)
{
    close_channel(end, any_channel());
}

static void act_neglect_notifications(struct end *end)
{
    end->node->lazy = !end->node->lazy;
    observe(end->node);
}

static const struct action {
    uint64_t weight;
    void (*on_end)(struct end *end);
    void (*anywhere)(void);
    enum {
        CORE,
        FAULT,
        SERVICE
    } kind;
} actions[] = {
    {20, act_pipeline, NULL, CORE},      {60, act_write, NULL, CORE},
    {40, act_read, NULL, CORE},          {10, act_notify, NULL, CORE},
    {50, act_send, NULL, CORE},          {50, act_recv, NULL, CORE},
    {5, act_flood, NULL, CORE},          {5, act_burst, NULL, CORE},
    {10, act_pile_up, NULL, CORE},       {20, act_cancel, NULL, CORE},
    {15, act_wait, NULL, CORE},          {3, act_meddle, NULL, CORE},
    {4, act_close_channel, NULL, CORE},  {2, act_neglect_notifications, NULL, CORE},
    {10, NULL, act_grant, CORE},         {16, NULL, act_revoke, CORE},
    {6, NULL, act_release_region, CORE}, {6, NULL, act_connect, CORE},
    {2, NULL, act_disconnect, CORE},     {4, NULL, fault_cut, FAULT},
    {4, NULL, fault_stall, FAULT},       {8, NULL, fault_kill_link, FAULT},
    {2, NULL, fault_jam_link, FAULT},    {2, NULL, fault_control, FAULT},
    {4, NULL, fault_pause, FAULT},       {2, NULL, fault_restart, FAULT},
    {60, NULL, act_value, SERVICE},      {60, act_want, NULL, SERVICE},
    {4, NULL, act_finish_step, SERVICE}, {60, act_call, NULL, SERVICE},
    {20, NULL, act_answer, SERVICE},     {20, NULL, act_cancel_job, SERVICE},
};

static void act(const struct action *action)
{
    struct end *end = action->on_end ? any_end() : NULL;
    if (action->anywhere)
        action->anywhere();
    else if (end)
        action->on_end(end);
    if (action->on_end && (!end || end->parted))
        act_connect();
}

/* Each seed leaves some things out and favours others, which finds more than an even mix. */
static void run_wild(void)
{
    uint64_t limits[TRL_COUNT(actions)], total = 0;
    for (size_t i = 0; i < TRL_COUNT(actions); i++) {
        bool allowed = (actions[i].kind != SERVICE || world.options.services) &&
                       (actions[i].kind != FAULT || !world.options.healthy);
        limits[i] = total += allowed ? actions[i].weight * below(3) : 0;
    }
    world.odds.late = one_in(2) ? 4 * (unsigned)any_scale(100) : 0;
    world.odds.refusal = one_in(2) ? 1 + (unsigned)any_scale(30) : 0;
    world.odds.damage = one_in(8) ? 4 * (unsigned)any_scale(16) : 0;
    world.odds.allocation = !world.options.brief && one_in(8) ? 20 * (unsigned)any_scale(50) : 0;
    if (world.options.healthy)
        world.odds = (struct odds){.refusal = world.odds.refusal};
    uint64_t pace = any_scale(500) * TRL_USEC;

    connect_nodes(world.hosts[0].node, world.hosts[1].node, 30 * TRL_SEC);
    run_for(one_in(4) ? 0 : 2 * TRL_MSEC);
    for (uint64_t left = world.options.brief ? 30 : 20 + below(240); left && total; left--) {
        uint64_t choice = below(total);
        size_t i = 0;
        while (choice >= limits[i])
            i++;
        act(&actions[i]);
        if (!one_in(3))
            run_for(one_in(12) ? any_duration() : (int64_t)below(pace));
    }
}

/* ---- Recovery ------------------------------------------------------------------------------- */

/* Posts a receive for the oldest message on each channel that has none waiting for its stream. */
static bool receive_leftovers(struct end *end)
{
    bool any = false;
    for (unsigned i = 0; i < world.channel_count && end->held; i++) {
        const struct trl_channel *channel = trl_map_get(&end->peer->tag->channel_ids, i);
        const struct trl_message *message =
            channel ? trl_list_first(&channel->messages, struct trl_message, entry) : NULL;
        any |= message != NULL;
        if (message)
            audit_matching(channel);
        if (message && trl_list_empty(&channel->unstarted))
            post_recv(end, i, TRL_ANY_TAG, message->size, true);
    }
    return any;
}

static const char *unrest(bool *busy)
{
    const char *why = NULL;
    trl_list_each (connection, &world.connections, struct connection, entry) {
        EACH_END (end, connection)
            *busy |= end->node->alive && receive_leftovers(end);
        why = why ? why : audit_unrest(connection);
    }
    for (struct host *host = world.hosts; host != world.hosts + world.host_count; host++) {
        ops_check_deadlines(host->node);
        if (host->node->service_locked)
            why = "a service waits for its memory";
        trl_list_each (op, &host->node->running, struct op, node_entry)
            if (op->type != TRL_OP_RECV || op->end->parted || op->local->ready_at > world.now)
                why = "an op has not ended";
    }
    const char *services = services_unrest();
    return *busy ? "messages are unread" : why ? why : services;
}

static void come_to_rest(void)
{
    int64_t limit = world.now + RECOVERY_MAX, pause = 100 * TRL_USEC;
    for (;;) {
        bool busy = false;
        const char *why = unrest(&busy);
        if (!why)
            return;
        check(world.now < limit, "long after the last fault, %s", why);
        pause = busy ? 100 * TRL_USEC : trl_sooner(2 * pause, TRL_SEC);
        run_for(pause);
    }
}

static void heal(void)
{
    trace("the faults end");
    world.odds = (struct odds){.refusal = world.odds.refusal};
    for (struct host *host = world.hosts; host != world.hosts + world.host_count; host++) {
        host->node->lazy = false;
        observe(host->node);
    }
    run_for(later(world.faults_end - world.now, 0));
    world.calm = true;
    come_to_rest();
    trl_list_each (link, &world.links, struct link, entry)
        link->jammed = false;
}

static void exercise(struct end *end)
{
    post_transfer(end, TRL_OP_WRITE, true);
    post_transfer(end, TRL_OP_READ, true);
    post_notify(end, any_scale(TRL_NOTIFY_MAX), true);
    post_send(end, 0, 0, any_message_size(), true);
    if (world.options.services)
        services_exercise(end);
}

/* With no excuse left, every op has to succeed. */
static void prove_recovery(void)
{
    bool connected = false;
    trace("all is at rest");
    world.past_excuses = world.excuses;
    if (world.allocations >= world.options.fail_allocation)
        world.excuses = (struct excuses){0};
    trl_list_each (connection, &world.connections, struct connection, entry)
        connected |= connection_is_up(connection);
    if (!connected || one_in(4)) {
        connect_nodes(world.hosts[1].node, world.hosts[0].node, 30 * TRL_SEC);
        come_to_rest();
    }
    trl_list_each (connection, &world.connections, struct connection, entry)
        EACH_END (end, connection)
            if (connection_is_up(connection) && end->held)
                exercise(end);
    come_to_rest();
    ops_check_delivery();
    values_check_delivery();
}

void scenario_run(void)
{
    if (world.options.script) {
        world.options.script();
    } else {
        build_cluster();
        run_wild();
        heal();
        prove_recovery();
    }
    for (struct host *host = world.hosts; host != world.hosts + world.host_count; host++)
        node_stop(host->node, false);
    ops_check_losses();
    trl_list_each (link, &world.links, struct link, entry)
        check(link->closed, "link %u was never closed", link->name);
    work_drop_all();
}
