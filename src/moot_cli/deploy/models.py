"""Downloads search models into an image that is being built, so that a start needs no network.

`python -m moot_cli.deploy.models [NAME...]` fetches those models, or else the default ones.
"""

import sys
from importlib.util import find_spec

from moot.protocol.errors import UsageError
from moot.settings import Settings


def used_by(settings: Settings) -> set[str]:
    """Return the models that a service with these settings may load."""
    return {settings.search_model, settings.memory_model}


if __name__ == "__main__" and find_spec("onnxruntime"):  # An image may lack the `search` extra.
    from moot.match import embedder

    try:
        for name in sys.argv[1:] or sorted(used_by(Settings())):
            embedder.load(name, None)
    except UsageError as error:
        sys.exit(str(error))
