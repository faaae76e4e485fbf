"""On-disk formats: run directories with their checkpoints and inputs, and report files."""
