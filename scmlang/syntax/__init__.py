"""Text to IR: the parser, the checker and their diagnostics."""
