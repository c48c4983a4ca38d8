"""What a run writes and later runs read: records, the turn log, results, resume and shards."""
