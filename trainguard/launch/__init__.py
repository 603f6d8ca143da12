"""`trainguard run`: guard a script that never imports trainguard."""
