# SPDX-License-Identifier: Apache-2.0
"""The benchmark harness. Made-up contenders test its arithmetic; no test asserts a speed."""

import json
import os
import re
import subprocess
import sys

import pytest
from suite import pages, peers, process, report
from suite.main import choose_rows
from suite.model import BANDWIDTH, LATENCY, CannotRun, Contender, Row, Target
from suite.runner import measure_row
from suite.verdict import judge


def giving(*values, key="gbytes_per_s", **more):
    """A measure that gives those values in turn, and then the last again."""
    left = list(values)
    return lambda seconds: {key: left.pop(0) if len(left) > 1 else left[0], **more}


def failing(seconds):
    raise CannotRun("no such | `device`\x1b[2J")


def outcome(measures, targets=(), metric=BANDWIDTH, rounds=3):
    contenders = [
        Contender(name, "peer", each if isinstance(each, dict) else {"": each})
        for name, each in measures.items()
    ]
    row = measure_row(Row("made/up", "made up", metric, contenders, targets), rounds, 1)
    judge(row)
    return row


def point(kind, size, *times):
    measure = giving(*times, key="seconds_per_op", gbytes_per_s=1)
    return Contender(f"{kind} {size}", kind, {"": measure}, size=size)


def steps(*points):
    row = measure_row(Row("made/up", "made up", BANDWIDTH, points), 5, 1)
    judge(row)
    return row["steps"]


def test_rounds_go_back_and_forth():
    order = []

    def noting(name):
        return lambda seconds: order.append(name) or {"gbytes_per_s": 1}

    outcome({name: noting(name) for name in "abc"})
    assert "".join(order) == "abccbaabc"


@pytest.mark.parametrize(
    ("probes", "kept", "state"),
    [
        ([1, 1, 2, 1, 9, 1], [1, 2, 3], " (cores 2 ns apart)"),
        ([1, 1, 9, 9, 9, 9], [2, 3, 4, 5], " (cores 9 ns apart)"),
        ([1, 1, 1, 9, 9, 99], [1, 2, 3, 4, 5], ""),
    ],
)
def test_only_runs_in_one_state_are_compared(probes, kept, state):
    contenders = [Contender("a", "peer", {"": giving(1, 2, 3, 4, 5)})]
    row = Row("made/up", "made up", BANDWIDTH, contenders, probe=iter(probes).__next__)
    record = measure_row(row, 5, 1)
    assert [run["gbytes_per_s"] for run in record["contenders"][0]["samples"]] == kept
    assert record["title"] == "made up" + state


def test_median_range_and_cpu():
    (result,) = outcome({"a": giving(9, 1, 4, seconds=0.5, cpu_seconds=1)})["contenders"]
    assert (result["median"], result["range"], result["cpu_s_per_gb"]) == (4, [1, 9], 0.5)


def test_search_gives_the_leaders_a_second_try_and_keeps_its_runs_out_of_the_rounds():
    settings = {"slow": giving(1), "steady": giving(5), "unlucky": giving(2, 9, 7), "bad": failing}
    (result,) = outcome({"a": settings})["contenders"]
    assert result["search"] == {"slow": 1, "steady": 5, "unlucky": 9}
    assert (result["settings"], result["range"]) == ("unlucky", [7, 7])
    assert [failure["settings"] for failure in result["failures"]] == ["bad"]


@pytest.mark.parametrize(
    ("metric", "against", "bound", "best", "measured", "met"),
    [
        (BANDWIDTH, ["low", "high"], 1.5, "high", 1.5, True),
        (BANDWIDTH, ["low", "high"], 1.6, "high", 1.5, False),
        (LATENCY, ["low", "high"], 3, "low", 3, True),
        (LATENCY, ["low", "high"], 2, "low", 3, False),
        (LATENCY, [], 7, None, 6, True),
        (BANDWIDTH, ["low", "absent"], 1, "low", 3, None),
        (BANDWIDTH, ["low", "absent"], 4, "low", 3, False),
        (BANDWIDTH, ["absent"], 1, None, None, None),
    ],
)
def test_targets(metric, against, bound, best, measured, met):
    values = {"ours": 6, "low": 2, "high": 4}
    measures = {name: giving(value, key=metric.key) for name, value in values.items()}
    row = outcome(measures | {"absent": failing}, [Target("ours", against, bound)], metric)
    (target,) = row["targets"]
    assert (target["best"], target["measured"], target["met"]) == (best, measured, met)
    assert report.VERDICTS[met] in report.target_line(row, [target])[-1]


def test_whoever_gave_no_figure_is_named_with_the_reason():
    lines = report.summary([outcome({"broken": failing, "idle": giving(0)})])
    assert r"| made up | broken | `no such \|  device  [2J` |" in lines
    assert "| made up | idle | `it gave 0 for gbytes_per_s` |" in lines


@pytest.mark.parametrize(
    ("size", "times", "factor"),
    [
        (1064, [2], 2),  # dearer just past a threshold
        (1064, [0.5], 0.5),  # and cheaper, so the threshold is too high
        (8000, [8], None),
        (8000, [16], 16),
        (1064, [2, 1, 2, 1, 2], None),  # noise
        (1064, [2, 1, 2], 2),  # one odd run in five hides nothing
    ],
)
def test_cliffs(size, times, factor):
    found = steps(point("tensorrail", 1000, 1), point("tensorrail", size, *times))
    expected = [(1000, size, factor, True)] if factor else []
    assert [(s["from"], s["to"], s["time_factor"], s["cliff"]) for s in found] == expected


@pytest.mark.parametrize(
    ("ours", "bare", "cliff"), [(16, 12, False), (16, 8, True), (0.5, 8, True)]
)
def test_a_step_that_memcpy_has_too_is_no_cliff(ours, bare, cliff):
    small = [point(kind, 1000, 1) for kind in ("tensorrail", "limit")]
    (step,) = steps(*small, point("tensorrail", 8000, ours), point("limit", 8000, bare))
    assert (step["memcpy_factor"], step["cliff"]) == (bare, cliff)


def measured(name="made/up", cpu="Abacus", metric=BANDWIDTH, rounds=3):
    values = {"Tensorrail": 4, "slow": 2, "quick": 5}
    measures = {name: giving(value, key=metric.key) for name, value in values.items()}
    targets = [Target("Tensorrail", [name], 1) for name in ("slow", "quick")]
    machine = {"CPU": cpu, "kernel": "Linux 9"}
    conditions = {"machine": machine, "peers": {"quick": "1.0"}, "seconds": 1}
    return outcome(measures, targets, metric, rounds) | {"name": name, "conditions": conditions}


def filled(words, rows, known=("made/up",)):
    page = pages.fill(f"top\n<!-- bench {words} -->\nstale\n<!-- end -->\n", rows, known)
    top, _, *lines, end = page.splitlines()
    assert (top, end) == ("top", "<!-- end -->")
    return [line for line in lines if line]


def test_a_table_has_its_targets_and_conditions():
    assert filled("made", [measured()])[2:] == [
        "| made up | 4.00 GB/s | 2.00 GB/s (slow) | 2.00 | ≥ 1 | met |",
        "|  | 4.00 GB/s | 5.00 GB/s (quick) | 0.800 | ≥ 1 | **missed** |",
        "Medians of 3 rounds on Abacus, with Linux 9.",
        "Peers: quick 1.0.",
    ]


def test_contenders_with_one_bound_share_a_line():
    measures = {"a": giving(1), "b": giving(3), "peer": giving(2)}
    row = outcome(measures, [Target(name, ["peer"], 1) for name in "ab"])
    ((_, ours, peer, ratios, _, verdicts),) = report.target_lines(row)
    assert (ours, peer) == ("1.00 / 3.00 GB/s (a / b)", "2.00 GB/s (peer)")
    assert (ratios, verdicts) == ("0.500 / 1.50", "**missed** / met")


@pytest.mark.parametrize("words", ["gpu", "made", "made/up gpu/*"])
def test_a_table_stays_unless_all_its_rows_ran(words):
    assert filled(words, [measured()], ["made/up", "made/too", "gpu/one"]) == ["stale"]


@pytest.mark.parametrize(
    ("style", "metric", "line"),
    [
        ("brief", BANDWIDTH, "4.00 GB/s | 5.00 GB/s (quick) | **0.80 times**"),
        ("brief", LATENCY, "4.00 us | 2.00 us (slow) | **0.50 times**"),
        ("losses", BANDWIDTH, "quick | 1.25 times"),
        ("losses", LATENCY, "slow | 2.00 times"),
    ],
)
def test_a_short_table_shows_the_loss(style, metric, line):
    assert filled(f"{style} made/u*", [measured(metric=metric)])[2:] == [f"| made up | {line} |"]


def test_merged_results_keep_their_own_conditions(tmp_path):
    runs = {
        tmp_path / "first.json": [measured("core/op", "Old"), measured("core/block", "Abacus")],
        tmp_path / "second.json": [measured("core/op", "New", rounds=1)],
    }
    for file, rows in runs.items():
        file.write_text(json.dumps(rows))
    (page := tmp_path / "page.md").write_text("<!-- bench core -->\n<!-- end -->\n")
    done = bench("--quick", "--out", tmp_path, "--page", page, "--load", *runs)
    assert done.returncode == 0, done.stderr
    said = re.findall(r"^(.* on \w+), with Linux", page.read_text(), re.MULTILINE)
    assert said == ["One round on New", "Medians of 3 rounds on Abacus"]


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md"])
def test_the_pages_name_rows_that_exist(page):
    tables = pages.TABLE.findall((process.ROOT / page).read_text(encoding="utf-8"))
    words = {word for _, marker, _ in tables for word in marker.split()}
    assert words
    assert choose_rows(sorted(words - pages.STYLES.keys()))


def test_the_peers_output_is_read_as_means():
    head = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
    assert peers.read_perftest(f"noise\n{head}\n9,0.01,0.02,0.063,1,1,1,16000000\n") == 0.0625
    assert peers.read_perftest(f"{head}\n9,1,2,16384.5,1,1,1,61\n") == 16384.5
    table = "bytes #sent #ack total time MB/sec usec/xfer Mxfers/sec\n8 1k =1k 15k 1s 0.1 4.5 0.2\n"
    assert peers.read_pingpong(table) == 4.5
    for read in (peers.read_perftest, peers.read_pingpong):
        with pytest.raises(CannotRun, match="cannot read"):
            read("")


@pytest.mark.parametrize(
    ("command", "timeout", "reason"),
    [
        (["/no/such/peer"], 60, "cannot start /no/such/peer: No such file"),
        (["sh", "-c", "echo first >&2; echo last >&2; exit 3"], 60, "status 3: last"),
        (["sleep", "100"], 0.05, "sleep did not end within 0.05 s"),
        (["echo", "{nonsense"], 60, "no line of JSON"),
    ],
)
def test_a_program_that_fails(command, timeout, reason):
    with pytest.raises(CannotRun, match=reason):
        process.figures_of(process.run(command, timeout=timeout))


def test_what_a_program_leaves_running_is_ended(tmp_path):
    os.mkfifo(fifo := tmp_path / "held")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as held:
        process.run(["sh", "-c", 'exec >"$0"; sleep 20 && echo survived &', fifo])
        os.set_blocking(held.fileno(), True)
        assert held.read() == ""


def test_every_target_names_contenders_of_its_row():
    for row in choose_rows(["*"]):
        names = [contender.name for contender in row.contenders]
        assert len(names) == len(set(names)), row.name
        for target in row.targets:
            assert {target.ours, *target.against} <= set(names), row.name


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bench-limit", "memcpy --size 65536 --threads 2"),
        ("bench-limit", "sockets --size 65536 --threads 2 --chunk 4096 --buffer 65536"),
        ("bench-limit", "sockets --size 65536 --notsent-lowat 8192 --rcvlowat 8192"),
        ("bench-limit", "line-pingpong"),
        *(("bench-growth", f"{what} --count 3") for what in ("blocks", "tensors", "peers")),
    ],
)
def test_the_suites_programs_run(name, settings):
    figures = peers.own(name, settings)[settings](0.01)
    assert figures["gbytes_per_s"] > 0
    assert figures["latency_us_mean"] == pytest.approx(1e6 / figures["ops_per_s"], 1e-3)


def test_pages_go_over_verbs_on_a_nic_with_no_data_path():
    (row,) = choose_rows(["projection"])
    for contender in row.contenders:
        (measure,) = contender.settings.values()
        assert measure(0.01)["ns_per_block"] > 0


def bench(*arguments, **env):
    command = [process.ROOT / "bench/run", *arguments]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=120
    )


def test_a_run_with_no_peers_installed(tmp_path):
    options = ["--rounds", "2", "--seconds", "0.01", "--only", "Tensorrail", "--only", "UCX"]
    options += ["--host-network", "--out", tmp_path, "host/tcp-rate"]
    done = bench(*options, TRL_BENCH_PEERS=str(tmp_path), TENSORRAIL_TIMEOUT="nonsense")
    assert done.returncode == 0, done.stderr
    assert "not shown (UCX did not run)" in done.stdout
    (row,) = json.loads((tmp_path / "results.json").read_text())
    ours, ucx = row["contenders"]
    assert [list(sample["rails"]) for sample in ours["samples"]] == [["tcp"], ["tcp"]]
    assert "ucx_perftest" in ucx["failures"][0]["reason"]

    assert (
        bench(
            "--load",
            tmp_path / "results.json",
            "--out",
            tmp_path / "again",
            TRL_BENCH_PEERS=str(tmp_path),
        ).returncode
        == 0
    )
    assert (tmp_path / "again/results.md").read_text() == (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "no row matches 'nonsense'"),
        (["--only", "nobody"], "no contender's name"),
        (["--seconds", "nan"], "must be above zero"),
        (["--load", "/no/such.json"], "No such file"),
    ],
)
def test_bad_usage(arguments, message, tmp_path):
    done = bench(*arguments, "--out", tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_namespace_has_only_loopback():
    script = """
import socket
from suite import machine
try:
    machine.isolate()
except PermissionError:
    raise SystemExit(77)
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname())
print(open("/proc/net/route").read().splitlines()[1:])
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=process.ROOT / "bench", capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this user may not make a network namespace")
    assert done.stdout == "[]\n", done.stderr


def test_both_ends_reach_each_other_over_veth():
    if subprocess.run(["unshare", "--map-root-user", "--net", "ip", "link"]).returncode:
        pytest.skip("this user may not make a network namespace, or iproute2 is missing")
    under = [process.ROOT / "bench/veth", 9000]
    # Loopback is up too, so the veth's own counter has to show the bytes.
    counted = [*under, "sh", "-c", '"$@" >/dev/null && ip -json -stats link show veth0', "sh"]
    sockets = [process.BUILD / "bench-limit", "sockets", "--size", 65536, "--seconds", 0.01]
    (link,) = json.loads(process.run([*counted, *sockets]).output)
    assert link["mtu"] == 9000
    assert link["stats64"]["tx"]["bytes"] > 65536
    (measure,) = process.tensorrail("--size 64K", under).values()
    assert list(measure(0.01)["rails"]) == ["tcp"]
