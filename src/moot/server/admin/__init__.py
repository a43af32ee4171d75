"""Manages keys, enrolment, membership of a mesh and the forwarding of its audit trail."""
