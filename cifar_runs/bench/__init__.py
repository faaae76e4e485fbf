"""`mixfeat bench`: our code against what a user could get elsewhere, interleaved in one run."""
