"""The runners for `prompt` jobs that go over HTTP, and what all prompt runners share."""
