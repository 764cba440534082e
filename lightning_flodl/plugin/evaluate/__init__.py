"""The loops of validation, test and prediction."""
