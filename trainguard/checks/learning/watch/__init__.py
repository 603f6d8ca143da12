"""The watchers of how a run goes, and of what it has learned."""
