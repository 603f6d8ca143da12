"""`trainguard run` puts this folder on PYTHONPATH. Any Python may load it, so it needs only the standard library."""
