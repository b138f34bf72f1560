"""The private API of third-party libraries that the package uses, one module for each library."""
