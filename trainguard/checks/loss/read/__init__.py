"""Read this subject's facts."""
