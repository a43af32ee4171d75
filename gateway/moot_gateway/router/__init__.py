"""The agent at the gateway's own card, which passes each message to the agent that fits it."""
