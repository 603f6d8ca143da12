"""Read trainers, models, Arrow data, batches and files into facts. All version differences live here."""
