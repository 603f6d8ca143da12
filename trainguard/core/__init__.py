"""What every subject shares: the registry of checks, the ledger, the settings, wording and common facts."""
