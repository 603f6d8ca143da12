"""Preference training and RL: pairs, rewards, and the models that a policy is compared with."""
