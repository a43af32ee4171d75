"""Runs embedding models, in this process or behind an endpoint."""

import os

# ONNX Runtime otherwise reports to Microsoft. It begins as it is imported, before a call could
# stop it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
