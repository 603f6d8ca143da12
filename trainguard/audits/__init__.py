"""The public audits. They train nothing, and return a report without raising for what they find."""
