"""The PyTorch adapter. Import it only once the user has imported torch."""
