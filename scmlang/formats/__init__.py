"""Tables, and other tools' model files."""
