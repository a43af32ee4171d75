"""The memory and CPU that `moot up` needs to start a mesh of many agents.

`python -m bench.start --beside PYTHON` also measures the Moot that another interpreter has.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from bench.load import ECHO


def until_quiet(processes):
    """Waits for the gateway to load its search model, and gives the CPU seconds used by then."""
    before = 0
    while (used := sum(sum(each.cpu_times()[:4]) for each in processes)) - before > 0.6:
        before = used
        time.sleep(2)
    return used


def start(python, agents):
    """Gives the MiB (PSS) and CPU seconds of all processes, and the seconds to be up."""
    with tempfile.TemporaryDirectory(prefix="moot-bench-") as folder:
        entries = (f'[agents.echo-{number}]\nrun = "{ECHO}"\n' for number in range(agents))
        Path(folder, "moot.toml").write_text("\n".join(entries))
        command, began = [python, "-u", "-m", "moot_cli", "up", "--port=0"], time.monotonic()
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=folder, text=True, **output) as up:
            try:
                assert any("The mesh is up" in line for line in up.stdout)
                seconds = time.monotonic() - began
                top = psutil.Process(up.pid)
                processes = [top, *top.children(recursive=True)]
                assert len(processes) >= agents + 2
                cpu = until_quiet(processes)
                memory = sum(each.memory_full_info().pss for each in processes)
                return memory / 2**20, cpu, seconds
            finally:
                up.terminate()
                up.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="PYTHON")
    parser.add_argument("--agents", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    runs = {python: [] for python in filter(None, (sys.executable, options.beside))}
    for _ in range(options.rounds):
        for python, figures in runs.items():
            figures.append(start(python, options.agents))
    print("| Moot | Memory MiB | CPU s | Up after s |\n|---|--:|--:|--:|")
    for python, figures in runs.items():
        memory, cpu, seconds = map(statistics.median, zip(*figures, strict=True))
        print(f"| {python} | {memory:,.0f} | {cpu:.1f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
