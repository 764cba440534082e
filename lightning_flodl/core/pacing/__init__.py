"""How many steps each rank takes, and on which batches."""
