"""Other tools' models and graphs, to and from the IR."""
