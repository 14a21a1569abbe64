"""Reading and writing PyTorch's objects. Import it only once the user has imported torch."""
