"""Runs securebroker and Mosquitto in turn under the same load on loopback, and prints the ratios.

securebroker has mutual TLS, a JSON Schema and fsync on. Mosquitto has mutual TLS and neither of the others.
Exits 1 if a target is missed.
"""

import argparse
import os
import platform
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import console
import delivery
import harness
import memory
import recipes
import rules

MAX_RSS_MIB = 100


class Case(NamedTuple):
    title: str
    load: str
    target: float | None = None


DURABLE = "--qos 1 --persistent --e2e-window 5000"
CASES = {
    "qos0": Case("QoS 0, one to one", "--count 500000", 3),
    "unbatched": Case("QoS 0, one to one, a TLS record for each", "--count 300000 --unbatched"),
    "fanout": Case("QoS 0, one to 50", "--count 20000 --subs 50 --e2e-window 200", 10),
    "qos1": Case("QoS 1, 10 publishers, window 64", f"--count 300000 {DURABLE} --pubs 10 --window 64", 1.5),
    "lockstep": Case("QoS 1, 200 publishers, window 1", f"--count 100000 {DURABLE} --pubs 200 --window 1"),
    "lone": Case("QoS 1, one publisher, window 1", f"--count 10000 {DURABLE} --window 1"),
    "backlog": Case("Backlog of 1,000,000", "--count 1000000 --mode offline --pubs 10"),
}
AGAINST_ITSELF = {
    "rules": rules.measure,
    "delivery": delivery.measure,
    "console": console.measure,
    "recipes": recipes.measure,
}


def verdict(target, met):
    return f"{target}: {'met' if met else 'MISSED'}"


def compare(folder, case, options):
    """The rows of one case. The brokers take turns, so that a slow spell of the machine falls on both."""
    runs = [], []
    for _ in range(options.runs):
        brokers = harness.securebroker(folder), harness.mosquitto(folder, options.mosquitto, options.inflight)
        for reports, starting in zip(runs, brokers, strict=True):
            with starting as broker:
                reports.append(broker.load(f"{case.load} --mqtt {options.mqtt}") | {"peak_mib": broker.peak_mib()})

    def row(title, field, judge=lambda ours, theirs: ""):
        ours, theirs = (statistics.median(report[field] for report in reports) for reports in runs)
        return f"| {title} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} | {judge(ours, theirs)} |"

    if "offline" in case.load:
        yield row(f"{case.title}: fill", "fill_per_s")
        yield row(f"{case.title}: drain", "drain_per_s")
        yield row(f"{case.title}: peak RSS in MiB", "peak_mib", lambda ours, _: memory_verdict(ours))
    elif case.target:
        yield row(case.title, "per_s", lambda a, b: verdict(f"{case.target:g} times", a >= case.target * b))
    else:
        yield row(case.title, "per_s")


def memory_verdict(mib):
    return verdict(f"under {MAX_RSS_MIB}", mib < MAX_RSS_MIB)


def report(folder, options):
    version = subprocess.run([options.mosquitto, "-h"], capture_output=True, text=True).stdout.splitlines()[0]
    yield f"{version}, Python {platform.python_version()}, {os.cpu_count()} cores, median of {options.runs}"
    if cases := [CASES[name] for name in options.cases if name in CASES]:
        yield "\n| Deliveries a second | securebroker | Mosquitto | Ratio | Target |\n|---|--:|--:|--:|---|"
    for case in cases:
        yield from compare(folder, case, options)
    if "memory" in options.cases:
        yield "\n| securebroker alone, one run | Peak RSS in MiB | Target | |\n|---|--:|---|---|"
        for title, mib, remark in memory.measure(folder):
            yield f"| {title} | {mib:.0f} | {memory_verdict(mib)} | {remark} |"
    for measure in (AGAINST_ITSELF[name] for name in options.cases if name in AGAINST_ITSELF):
        yield "\n| securebroker against itself | Result | Target |\n|---|--:|---|"
        for title, result, target, met in measure(folder, options.runs):
            yield f"| {title} | {result} | {verdict(target, met) if target else ''} |"


def parse_options():
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    names = [*CASES, "memory", *AGAINST_ITSELF]
    parser.add_argument("cases", nargs="*", metavar="CASE", default=names, help=f"any of {', '.join(names)} (all)")
    parser.add_argument("--runs", type=int, default=5, help="runs to take the median of (5)")
    parser.add_argument("--mqtt", choices=["4", "5"], default="4", help="protocol level: 4 is 3.1.1 (4)")
    parser.add_argument("--mosquitto", default="mosquitto", help="the program to compare with")
    parser.add_argument("--inflight", type=int, default=65535, help="Mosquitto's max_inflight_messages (65535)")
    parser.add_argument("--dir", type=Path, default=harness.HERE, help="a folder on the disk to measure (here)")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"no case {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    if options.runs < 1 or not options.dir.is_dir():
        parser.error("--runs must be 1 or more, and --dir a folder")
    found = shutil.which(options.mosquitto, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if not found:
        parser.error(f"cannot find {options.mosquitto}; install Mosquitto, or give its path with --mosquitto")
    options.mosquitto = Path(found).absolute()
    return options


def main():
    options, missed = parse_options(), False
    with harness.workshop(options.dir) as folder:
        for line in report(folder, options):
            print(line, flush=True)
            missed |= "MISSED" in line
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
