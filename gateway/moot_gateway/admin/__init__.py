"""Holds the administration that only a gateway does: enrolment, audit and policy warnings."""
