"""Decides how many steps each rank takes between two averages, and on which batches."""
