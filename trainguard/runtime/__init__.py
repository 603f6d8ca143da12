"""The callback: attaching to a trainer, agreement between ranks, and clean stops."""
