"""The coordinator and agent processes. They never import torch."""
