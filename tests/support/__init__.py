"""Data generators and assertions that several test modules share."""
