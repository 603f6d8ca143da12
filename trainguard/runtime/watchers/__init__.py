"""The watchers whose facts several subjects read."""
