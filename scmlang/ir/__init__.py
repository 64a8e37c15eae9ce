"""The typed, located representation in which the front end and the back end meet."""
