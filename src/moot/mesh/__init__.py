"""This is an agent's side of the gateway. It finds the other agents, and connects to them."""
