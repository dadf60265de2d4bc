"""The trial of provider batches, journals and fallbacks. Start with trial.py."""
