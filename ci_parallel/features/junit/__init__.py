"""`junit`: the test cases in the report that a job writes."""
