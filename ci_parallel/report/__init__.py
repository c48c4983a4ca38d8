"""The console, the turn log, the results and the timeline: listeners to events."""
