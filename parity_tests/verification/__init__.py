"""The `verify_` functions. Each runs scenarios, diagnoses the differences, and passes the results to the report."""
