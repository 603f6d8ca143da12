"""Try the guard on a tiny copy of each text architecture that transformers has."""
