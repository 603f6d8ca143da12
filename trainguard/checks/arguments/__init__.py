"""Arguments: training arguments that can never take effect."""
