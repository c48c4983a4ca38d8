"""`for_each: {parts: …}`: a long text as the items of a loop."""
