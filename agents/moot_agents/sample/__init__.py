"""The sample mesh writes a briefing on the repository in the current folder, with no model."""
