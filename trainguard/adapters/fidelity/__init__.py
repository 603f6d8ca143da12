"""Compare a sample of rows, as the loss sees them, with what the user wrote."""
