"""All that knows GitHub: inputs, outputs, commands, the summary and artifacts."""
