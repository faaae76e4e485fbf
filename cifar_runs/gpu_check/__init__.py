"""`mixfeat gpu-check`: the checks that need a GPU, in one command."""
