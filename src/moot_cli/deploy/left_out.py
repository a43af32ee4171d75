"""Names what stays out of a mesh's image, and fails a build that let any of it in.

Docker's classic builder overlooks Dockerfile.dockerignore, and would copy the mesh's keys. So the
Dockerfile runs `python -m moot_cli.deploy.left_out [PATH...]` in the folder that it has copied.
"""

import sys
from itertools import chain
from pathlib import Path

NAMES = (
    *(".moot", ".env", ".env.*", "*.env", ".envrc", "*.pem", "*.key", "*.p12", "mesh.ca"),
    *(".netrc", ".npmrc", ".pypirc", ".ssh", ".aws"),
    *(".git", ".venv*", "venv", "node_modules", "__pycache__"),
)

if __name__ == "__main__":
    named = chain.from_iterable(map(Path().rglob, NAMES))
    for found in chain(filter(Path.exists, map(Path, sys.argv[1:])), named):
        sys.exit(
            f"{found} must stay out of the image. Build with BuildKit or Podman, which read "
            "Dockerfile.dockerignore. If you let it in on purpose, remove this step."
        )
