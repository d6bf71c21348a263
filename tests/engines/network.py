# SPDX-License-Identifier: Apache-2.0
"""Hosts that are network namespaces, the cables between them, and the software NIC."""

import contextlib
import itertools
import json
import os
import subprocess
from pathlib import Path

SOFTNIC = Path(__file__).parents[2] / "build/softnic"
CLIENT = "10.0.0.1"
numbers = itertools.count(2)


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def isolate():
    """Moves the tests into a namespace of their own, with a switch that every host is on."""
    os.unshare(os.CLONE_NEWNET)
    run("ip", "link", "set", "lo", "up")
    # A bridge otherwise takes a port's address, and changes it when an earlier test's host goes.
    run("ip", "link", "add", "switch", "address", "02:00:00:00:00:01", "up", "type", "bridge")
    run("ip", "address", "add", f"{CLIENT}/24", "dev", "switch")


class Host(contextlib.AbstractContextManager):
    def __init__(self):
        number = next(numbers)
        self.address = f"10.0.0.{number}"
        # The namespace lasts while this process waits for the end of its input.
        self.holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.holder.stdout.readline()
        self.enter = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]
        port = f"port{number} up master switch"
        run(*f"ip link add {port} type veth peer name eth0 netns {self.holder.pid}".split())
        self.run("ip link set lo up")
        self.configure("eth0", self.address)
        self.run(f"ip route add default via {CLIENT}")

    def __exit__(self, *error):
        self.holder.communicate()

    def run(self, command):
        return run(*self.enter, *command.split())

    def configure(self, interface, address):
        self.run(f"ip address add {address}/24 dev {interface}")
        self.run(f"ip link set {interface} up")


class Cable:
    """Joins two hosts directly. It is slowed, cut and metered at the sender's end."""

    def __init__(self, number, sender, receiver):
        self.name, self.sender = f"rail{number}", sender
        far_end = f"name {self.name} netns {receiver.holder.pid}"
        sender.run(f"ip link add {self.name} type veth peer {far_end}")
        sender.configure(self.name, f"10.{number}.0.1")
        receiver.configure(self.name, f"10.{number}.0.2")

    def carried(self):
        [link] = json.loads(self.sender.run(f"ip -json -statistics link show {self.name}"))
        return link["stats64"]["tx"]["bytes"]

    @contextlib.contextmanager
    def slowed(self, rate):
        self.sender.run(f"tc qdisc add dev {self.name} root tbf rate {rate} burst 128k limit 256k")
        try:
            yield
        finally:
            self.sender.run(f"tc qdisc delete dev {self.name} root")

    @contextlib.contextmanager
    def cut(self):
        self.sender.run(f"ip link set {self.name} down")
        try:
            yield
        finally:
            self.sender.run(f"ip link set {self.name} up")


@contextlib.contextmanager
def software_nics():
    """Runs an InfiniBand fabric, and gives the variables with which a process finds it."""
    command = [SOFTNIC, "--profile", "mlx5-ib", "--nics", "2", "--", "sh", "-c", "env; echo; cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={"PATH": os.defpath}, **pipes) as fabric:
        variables = dict(line[:-1].split("=", 1) for line in iter(fabric.stdout.readline, "\n"))
        del variables["PATH"]
        yield variables
    assert fabric.returncode == 0, "a NIC was misused"
