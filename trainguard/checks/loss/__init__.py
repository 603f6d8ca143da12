"""Loss and gradients: what the loss teaches, and whether it and its gradients are finite."""
