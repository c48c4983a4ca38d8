"""What people read: the console and the timeline."""
