"""Times Overspill against DeepSpeed and plain PyTorch. `./dev bench` runs it."""
