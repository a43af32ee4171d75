"""The sample mesh: a briefing on the repository in the current folder, with no model."""
