"""`vivace compare`: how long each recipe takes to reach the same quality. Only its child processes import torch."""
