"""Fuzzes the parsers that Moot wrote, guided by coverage. `make fuzz` runs it.

    python -m tests.fuzz.drive SECONDS [TARGET...]    fuzz each target for that long
    python -m tests.fuzz.drive FILE                   run one saved find again

Inputs that reached new code are kept in .fuzz/, so each run goes on from the last. A target stops
at its first find, which is saved there too.
"""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(".fuzz")
PARSERS = ["moot.protocol", "moot.client.transports.sse"]


def fuzz(name, seconds):
    """libFuzzer ends the process when it is done, so each target has one of its own."""
    import atheris

    with atheris.instrument_imports(include=PARSERS, exclude=[]):
        from tests.fuzz.targets import TARGETS

    check, seeds, mutate, longest = TARGETS[name]
    (corpus := FOLDER / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-max_len={longest}", "-timeout=10"]
    options += [f"-artifact_prefix={FOLDER}/{name}.", "-print_final_stats=1", "-verbosity=0"]

    def mutator(data, room, seed):
        return (mutate(data, seed) or atheris.Mutate(data, room))[:room]

    atheris.Setup([name, str(corpus), *options], check, custom_mutator=mutator)
    atheris.Fuzz()


def main(first, *names):
    if first == "--one":
        return fuzz(*names)
    from tests.fuzz.targets import TARGETS

    if (find := Path(first)).is_file():
        return TARGETS[find.name.partition(".")[0]].check(find.read_bytes())
    if not (first.isdecimal() and int(first) and TARGETS.keys() >= set(names)):
        return f"Give a whole number of seconds, and any of: {', '.join(TARGETS)}"
    failed = []
    for name in names or TARGETS:
        print(f"Fuzzing {name} for {first} s", flush=True)
        command = [sys.executable, "-Wignore", "-m", __spec__.name, "--one", name, first]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for line in done.stdout.decode(errors="replace").splitlines():
            if "executed_units" in line or (done.returncode and not line.startswith("INFO")):
                print(f"  {line[:2000]}", flush=True)
        failed += [name] if done.returncode else []
    return f"Faults were found in: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:] or ["60"]))
