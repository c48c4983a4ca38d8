"""The runners, which carry out jobs. Each implements `plan.jobs.Runner`."""
