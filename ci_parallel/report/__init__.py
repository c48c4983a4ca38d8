"""What people read: the console, the timeline, JUnit, SARIF, and the output of `each`."""
