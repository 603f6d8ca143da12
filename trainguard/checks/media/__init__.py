"""Images, sound and spans: inputs that are no tokens, and their targets."""
