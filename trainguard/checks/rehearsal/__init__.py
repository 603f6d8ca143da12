"""Rehearsal: crashes that `rehearse=True` meets before step 1."""
