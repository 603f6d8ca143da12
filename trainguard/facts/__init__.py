"""Frozen values: what is known of rows, models, schedules and steps. Adapters make them and checks read them."""
