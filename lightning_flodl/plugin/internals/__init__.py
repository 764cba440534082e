"""Every use of a private name of Lightning, torchmetrics or the DataLoader. `flavor` checks them at start-up."""
