"""What Strop reads from and writes to folders: runs, and the models in them."""
