"""`run` jobs, and the handling of local processes that agent CLIs share with them."""
