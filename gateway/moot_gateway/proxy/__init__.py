"""Forwards the A2A operations to an instance of an agent.

`factory` gives an agent's forwarder. The `forwarder` sends the request, and retries it on the
instances that the `balancer` chooses. `affinity` keeps a conversation at one store.
"""
