"""Read files of pre-tokenised text."""
