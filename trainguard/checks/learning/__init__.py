"""Learning over time: a run that loses what it knew, or learns its rows by heart."""
