"""One module for each kind of job, behind `core.jobs.Runner`."""
