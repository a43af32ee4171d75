"""An agent's side of the gateway: it finds the other agents, and connects to them."""
