"""Downloads search models into an image that is being built, so that a start needs no network.

`python -m moot_cli.deploy.models [NAME...]` fetches those models, or else the default one.
"""

import sys
from importlib.util import find_spec

from moot.match import embedder
from moot.protocol.errors import UsageError
from moot.settings import Settings

if __name__ == "__main__" and find_spec("onnxruntime"):  # An image may lack the `search` extra.
    try:
        for name in sys.argv[1:] or [Settings().search_model]:
            embedder.load(name, None)
    except UsageError as error:
        sys.exit(str(error))
