"""`foretree bench`: races a bundle's drafters and rules against its plain decoding."""
