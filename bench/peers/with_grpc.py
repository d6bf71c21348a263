# SPDX-License-Identifier: Apache-2.0
"""Unary grpcio calls, one at a time, whose reply is --size raw bytes with no protobuf."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pair

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
TUNED = [
    ("grpc.http2.max_frame_size", (16 << 20) - 1),
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.http2.write_buffer_size", 16 << 20),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    ("grpc.enable_retries", 0),
]


def body(end: pair.End) -> None:
    import grpc

    settings = UNLIMITED + (TUNED if end.options.tuned else [])
    if end.is_server:
        payload = end.buffer(source=True).tobytes()
        fetch = grpc.unary_unary_rpc_method_handler(lambda request, context: payload)
        service = grpc.method_handlers_generic_handler("bench", {"fetch": fetch})
        server = grpc.server(ThreadPoolExecutor(1), [service], options=settings)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        end.swap(port)
        end.attend()
    else:
        channel = grpc.insecure_channel(f"ipv4:127.0.0.1:{end.swap()}", settings)
        call = channel.unary_unary("/bench/fetch")
        end.time(lambda: call(b""))
        end.check(np.frombuffer(call(b""), np.uint8))
    end.swap()  # before the server goes


pair.main(body, tuned=0)
