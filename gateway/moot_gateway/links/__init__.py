"""The gateway's side of the links over which agents with no open port are served."""
