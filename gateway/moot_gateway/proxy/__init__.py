"""Forwards the A2A operations to an instance of an agent.

`factory` gives an agent's forwarder. The `forwarder` checks and records who owns each task, and its
`dispatcher` tries the instances that the `balancer` chooses. `affinity` keeps a conversation at one
store.
"""
