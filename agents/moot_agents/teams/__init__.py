"""Teams. Each kind is one file with its `Options` and a `run`; `meeting.py` is what they share."""
