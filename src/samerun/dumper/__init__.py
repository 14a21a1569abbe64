"""A stand-in for the TensorDumper of ACCV-Lab."""
