"""The runners that send prompts to agent CLIs on this machine."""
