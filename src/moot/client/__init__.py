"""Calls any A2A agent, and looks agents up at a gateway."""
