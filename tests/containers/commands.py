import subprocess
import sys
from pathlib import Path

MOOT = Path(sys.executable).with_name("moot")


def run(*command, check=True, **options):
    """What the command printed. Without `check` it may fail, and its errors are included."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert not (check and done.returncode), f"{command}: {done.stdout}{done.stderr}"
    return (done.stdout if check else done.stdout + done.stderr).strip()
