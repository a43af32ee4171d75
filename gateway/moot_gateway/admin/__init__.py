"""The gateway's own part of administration: enrolment, the audit trail and policy warnings."""
