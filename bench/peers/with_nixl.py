# SPDX-License-Identifier: Apache-2.0
"""NIXL's UCX backend: prepared transfers, posted again as they end."""

import itertools

import numpy as np
import pair


def body(end: pair.End) -> None:
    from nixl_cu12._api import nixl_agent, nixl_agent_config

    options = end.options
    source = end.is_server == (options.op == "READ")
    # Without its progress thread, the server polls.
    config = nixl_agent_config(bool(options.progress), num_threads=options.threads)
    agent = nixl_agent("server" if end.is_server else "driver", config)
    buffer = end.buffer(source)
    agent.register_memory([(buffer.ctypes.data, buffer.nbytes, 0, "")], "DRAM")
    metadata, base = end.swap((agent.get_agent_metadata(), buffer.ctypes.data))
    other = agent.add_remote_agent(metadata)
    if end.is_server:
        end.attend(None if options.progress else agent.get_new_notifs)
    else:
        lists = [
            agent.get_xfer_descs(
                np.array([(start + at, end.size, 0) for at in end.offsets(side)], np.uint64), "DRAM"
            )
            for start, side in ((buffer.ctypes.data, source), (base, not source))
        ]
        handles = [agent.initialize_xfer(options.op, *lists, other) for _ in range(options.depth)]
        states = dict.fromkeys(handles, "DONE")
        turns = itertools.cycle(handles)

        def finish(handle: object) -> None:
            while states[handle] == "PROC":
                states[handle] = agent.check_xfer_state(handle)
            if states[handle] != "DONE":
                raise RuntimeError("the transfer failed")

        def post() -> None:
            finish(handle := next(turns))
            states[handle] = agent.transfer(handle)

        end.time(post, lambda: list(map(finish, handles)))
    if not source:
        end.check(buffer)
    end.swap()  # before the agent goes


pair.main(body, op="WRITE", progress=0, threads=0, depth=pair.DEPTH)
