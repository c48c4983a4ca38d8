"""What a run writes and later runs read: its output directory, turn log and results."""
