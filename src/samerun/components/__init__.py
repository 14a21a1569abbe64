"""Functions as components that run locally, on Kubeflow and on Ray."""
