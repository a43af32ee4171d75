"""Compile the .proto files into the descriptor set that Moot loads.

Generated `_pb2` modules would register in protobuf's global pool, where they clash with those of
any other A2A library in the process.
"""

import argparse
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

HERE = Path(__file__).resolve().parent
TARGET = HERE.parent / "src" / "moot" / "protocol" / "wire" / "a2a.binpb"


def build() -> bytes:
    sources = sorted(path.name for path in HERE.glob("*.proto"))
    includes = [f"-I{HERE}", f"-I{files('grpc_tools') / '_proto'}"]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / TARGET.name
        if protoc.main(["protoc", *includes, "--include_imports", f"-o{output}", *sources]):
            sys.exit("protoc failed")
        return output.read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the set is out of date")
    if not parser.parse_args().check:
        TARGET.write_bytes(build())
    elif not TARGET.exists() or TARGET.read_bytes() != build():
        sys.exit(f"{TARGET.name} is out of date: run `python protos/compile.py`")


if __name__ == "__main__":
    main()
