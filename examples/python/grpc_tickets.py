# SPDX-License-Identifier: Apache-2.0
"""A gRPC service that carries only tickets, while the tensors travel over Tensorrail.

    pip install grpcio grpcio-tools numpy
    python examples/python/grpc_tickets.py

The client grants its input and its output, and revokes both when the call ends. So a server that is
late can never write into memory that the client has begun to reuse.
"""

import functools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import grpc
import numpy as np
import numpy.typing as npt

import tensorrail as trl

messages, services = grpc.protos_and_services("projector.proto")

Matrix = npt.NDArray[np.float32]
WEIGHTS: Matrix = np.random.default_rng(0).random((1024, 64), dtype=np.float32)
ROWS_MAX = 1 << 16
TIMEOUT = 60


class Projector:
    def __init__(self, node: trl.Node) -> None:
        self.connect = functools.lru_cache(maxsize=64)(node.connect)

    def Project(self, request: Any, context: Any) -> Any:
        if request.rows > ROWS_MAX:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"give at most {ROWS_MAX} rows")
        if trl.describe_ticket(request.input_ticket).size != request.rows * 1024 * 4:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the input has another size")
        batch = np.empty((request.rows, 1024), np.float32)
        try:
            peer = self.connect(request.address)
            peer.read(batch, request.input_ticket).wait()
            write = peer.write(batch @ WEIGHTS, request.output_ticket)
            write.wait()
        except trl.Error as error:
            self.connect.cache_clear()
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return messages.Response(rails=write.rails)


def serve(parent: Connection) -> None:
    with trl.Node() as node:
        server = grpc.server(ThreadPoolExecutor(4))
        services.add_ProjectorServicer_to_server(Projector(node), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        parent.send(port)
        parent.recv()
        server.stop(None).wait()


def project(node: trl.Node, stub: Any, batch: Matrix) -> Matrix:
    output = np.empty((len(batch), 64), np.float32)
    with node.register(batch) as source, node.register(output) as destination:
        request = messages.Request(
            address=node.address,
            rows=len(batch),
            input_ticket=source.grant().ticket,
            output_ticket=destination.grant(write=True, read=False).ticket,
        )
        response = stub.Project(request, timeout=TIMEOUT)
    print(
        f"gRPC carried {request.ByteSize() + response.ByteSize()} bytes, and Tensorrail "
        f"{batch.nbytes + output.nbytes} over {', '.join(response.rails)}"
    )
    return output


def main() -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    theirs.close()
    options = [("grpc.enable_http_proxy", 0)]
    with trl.Node() as node, grpc.insecure_channel(f"127.0.0.1:{ours.recv()}", options) as channel:
        for rows in (1, 8192):
            batch = np.random.default_rng(rows).random((rows, 1024), dtype=np.float32)
            output = project(node, services.ProjectorStub(channel), batch)
            np.testing.assert_allclose(output, batch @ WEIGHTS, rtol=1e-4)
    ours.send("stop")
    server.join()
    print("The results are right.")


if __name__ == "__main__":
    main()
