"""What each `model.py` of the repository delegates to. Importable only inside a model's process."""
