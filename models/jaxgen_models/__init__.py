"""The mathematics of the models, and their weight files. This package knows no request."""
