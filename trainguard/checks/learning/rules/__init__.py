"""The rules about how a run goes, and about what it has learned."""
