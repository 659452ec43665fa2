"""Speed, beside PyTorch. Nothing else in the project imports PyTorch."""
