"""Each kind of job, behind `core.jobs.Runner`."""
