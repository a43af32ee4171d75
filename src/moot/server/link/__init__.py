"""A link is a connection that an agent opens to its gateway, and is then served over."""
