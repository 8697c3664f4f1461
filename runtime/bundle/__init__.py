"""What is on disk: the manifest, a bundle's files, and archives of arrays."""
