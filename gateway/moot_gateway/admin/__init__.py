"""The mesh's keys, invites, policy and audit trail."""
